package interop;

import java.io.Closeable;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import org.apache.rocketmq.remoting.exception.RemotingCommandException;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** Stands before the name server, and changes each route so that one given broker is the master and the only one. */
final class Signpost implements Closeable {
    private final ServerSocket listener = new ServerSocket(0, 0, InetAddress.getLoopbackAddress());
    private final String brokers;

    Signpost(String broker) throws IOException {
        brokers = "\"brokerAddrs\":{0:\"" + broker + "\"}";
        new Thread(() -> {
            try {
                while (true) {
                    Socket client = listener.accept();
                    new Thread(() -> serve(client)).start();
                }
            } catch (IOException closed) {
                // The scenario is over.
            }
        }).start();
    }

    String address() {
        return listener.getInetAddress().getHostAddress() + ":" + listener.getLocalPort();
    }

    private void serve(Socket socket) {
        try (Line client = new Line(socket); Line namesrv = Line.to(Cluster.NAMESRV, Check.PATIENCE_MILLIS)) {
            while (true) {
                RemotingCommand reply = namesrv.call(client.read());
                if (reply.getBody() != null) {
                    String route = new String(reply.getBody(), StandardCharsets.UTF_8);
                    String changed = route.replaceAll("\"brokerAddrs\":\\{[^}]*}", brokers);
                    Check.require(changed.contains(brokers), "the brokers are replaced in " + route);
                    reply.setBody(changed.getBytes(StandardCharsets.UTF_8));
                }
                client.write(reply);
            }
        } catch (IOException | RemotingCommandException ended) {
            // The client sees its connection end, and makes another if it needs one.
        }
    }

    @Override
    public void close() throws IOException {
        listener.close();
    }
}
