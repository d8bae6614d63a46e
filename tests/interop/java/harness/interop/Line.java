package interop;

import java.io.BufferedInputStream;
import java.io.Closeable;
import java.io.DataInputStream;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.nio.ByteBuffer;
import org.apache.rocketmq.remoting.exception.RemotingCommandException;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** A remoting connection that carries only what its owner writes. The client shares one among all its callers. */
final class Line implements Closeable {
    private final Socket socket;
    private final DataInputStream input;

    Line(Socket connected) throws IOException {
        socket = connected;
        socket.setTcpNoDelay(true);
        input = new DataInputStream(new BufferedInputStream(socket.getInputStream()));
    }

    /** The patience is for the connection, and then for each read. */
    static Line to(String address, int patienceMillis) throws IOException {
        String[] parts = address.split(":");
        Socket socket = new Socket();
        try {
            socket.setSoTimeout(patienceMillis);
            socket.connect(new InetSocketAddress(parts[0], Integer.parseInt(parts[1])), patienceMillis);
            return new Line(socket);
        } catch (IOException e) {
            socket.close();
            throw e;
        }
    }

    void write(RemotingCommand command) throws IOException {
        ByteBuffer frame = command.encode();
        socket.getOutputStream().write(frame.array(), frame.position(), frame.remaining());
    }

    RemotingCommand read() throws IOException, RemotingCommandException {
        byte[] frame = new byte[input.readInt()];
        input.readFully(frame);
        return RemotingCommand.decode(frame);
    }

    RemotingCommand call(RemotingCommand request) throws IOException, RemotingCommandException {
        write(request);
        return read();
    }

    @Override
    public void close() throws IOException {
        socket.close();
    }
}
