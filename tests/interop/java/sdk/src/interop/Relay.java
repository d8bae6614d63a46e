package interop;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.ArrayList;
import java.util.List;

/** A mapped port on loopback, which can be cut. */
final class Relay {
    private final ServerSocket listener = new ServerSocket(0, 0, InetAddress.getLoopbackAddress());
    private final List<Socket> sockets = new ArrayList<>();
    private int targetPort;
    private boolean isCut;

    Relay(String target) throws IOException {
        leadTo(target);
        inBackground(() -> {
            while (true) {
                join(listener.accept());
            }
        });
    }

    String address() {
        return listener.getInetAddress().getHostAddress() + ":" + listener.getLocalPort();
    }

    /** It applies to new connections. */
    synchronized void leadTo(String target) {
        targetPort = Integer.parseInt(target.split(":")[1]);
    }

    /** Ends every connection, and each new one. The port stays taken, so that the client finds nobody else there. */
    synchronized void cut() throws IOException {
        isCut = true;
        for (Socket socket : sockets) {
            socket.close();
        }
    }

    private synchronized void join(Socket client) throws IOException {
        if (isCut) {
            client.close();
            return;
        }
        try {
            Socket server = new Socket(listener.getInetAddress(), targetPort);
            sockets.addAll(List.of(client, server));
            copy(client, server);
            copy(server, client);
        } catch (IOException targetIsDown) {
            client.close();
        }
    }

    private static void copy(Socket from, Socket to) {
        inBackground(() -> {
            try (from; to) {
                from.getInputStream().transferTo(to.getOutputStream());
            }
        });
    }

    private interface Job {
        void run() throws IOException;
    }

    private static void inBackground(Job job) {
        new Thread(() -> {
            try {
                job.run();
            } catch (IOException closed) {
                // The peers see their connection end.
            }
        }).start();
    }
}
