package interop;

import static interop.Messages.bodies;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;

/** A consumer in a process of its own, so that it can be killed. It prints each body that it gets. */
public final class Member {
    private Member() {}

    public static void main(String[] args) throws Exception {
        DefaultMQPushConsumer consumer = Cluster.configure(new DefaultMQPushConsumer(args[0]));
        consumer.subscribe(args[1], "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            bodies(messages).forEach(System.out::println);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        // Standard input ends when the parent does.
        System.in.readAllBytes();
        Runtime.getRuntime().halt(0);
    }

    static Process spawn(Fixture f, Collection<String> received) throws IOException {
        List<String> command = new ArrayList<>();
        command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
        command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
        command.addAll(List.of("-cp", System.getProperty("java.class.path"), Member.class.getName(), f.group, f.topic));
        Process process = new ProcessBuilder(command).redirectErrorStream(true).start();
        f.onClose(process::destroyForcibly);
        new Thread(() -> process.inputReader().lines().forEach(received::add)).start();
        return process;
    }
}
