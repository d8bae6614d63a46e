package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.impl.MQAdminImpl;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Corestage's own command line, with Apache's client at the other end. */
final class Tools {
    private Tools() {}

    @Scenario
    static void commandLine(Fixture f) throws Exception {
        String topic = f.topic;
        String group = f.group;
        // For its first second, Apache's broker has no samples and fails the request for its rates.
        await("the broker's status", Tools::status, shown -> shown.contains(Cluster.BROKER + " up "));
        run("topic", "create", topic, "--queues", "2");
        run("group", "create", group, "--retries", "5");
        shows(run("topic", "list"), topic + " 2 read-write " + Cluster.BROKER_NAME);

        List<String> texts = new ArrayList<>(numbered("line", 10));
        List<String> send = new ArrayList<>(List.of("send", topic, "--mode", "pipelined"));
        send.addAll(List.of("--tag", "cli", "--key", "order-1", "--property", "size=7"));
        send.addAll(texts);
        run(send.toArray(String[]::new));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = f.consumer(c -> c.registerMessageListener(inbox.concurrently()));
        inbox.awaitExactly(texts);
        MessageExt first = inbox.messages().get(0);
        equal(List.of("cli", "order-1", "7"), List.of(first.getTags(), first.getKeys(), first.getProperty("size")), "labels");
        DefaultMQProducer producer = f.producer();
        MQAdminImpl admin = Cluster.instance(producer).getMQAdminImpl();
        awaitEqual(body(first), () -> body(admin.queryMessageByUniqKey(topic, first.getMsgId())), "the unique match");

        // The client compresses this one with the codec of its JVM.
        String large = "squeeze".repeat(5000);
        Message message = message(topic, large);
        message.setTags("java");
        producer.send(message);
        texts.add(large);
        equal(large + "\n", run("tail", topic, "--from", "1h", "--tag", "java", "--count", "1", "--raw"), "inflated");
        String selected = run("tail", topic, "--no-follow", "--sql", "size > 5", "--raw");
        equal(texts.subList(0, 10), sorted(selected.lines().toList()), "the selected messages");
        shows(run("topic", "describe", topic), "Messages: 11\nGroups: " + group);

        awaitEqual(11L, () -> Cluster.committed(group, topic, 2), "the committed offsets");
        shows(run("group", "describe", group), "1 online (push, clustering)");
        shows(run("group", "reset", group, "--topic", topic, "--to", "start"), "Told the consumers");
        await("every message again", () -> texts.stream().allMatch(text -> inbox.of(text).size() > 1), all -> all);

        consumer.shutdown();
        await("the member to leave", () -> run("group", "describe", group), text -> text.contains("none online"));
        // The consumer's last commits are one-way, and may land after it has left.
        await("a reset to the start", () -> {
            shows(run("group", "reset", group, "--topic", topic, "--to", "start"), "Moved");
            return run("group", "lag", group);
        }, text -> text.contains("Total 11\n"));
        run("group", "reset", group, "--topic", topic, "--to", "end");
        equal(11L, Cluster.committed(group, topic, 2), "the offsets after a reset to the end");
        shows(run("group", "list"), group + " 0 0 " + topic);

        run("group", "delete", group);
        run("topic", "delete", topic);
        require(!run("group", "list").contains(group), "the group is gone");
        require(!run("topic", "list").contains(topic), "the topic is gone");
    }

    /** The output of a command that must succeed, with single spaces between its columns. */
    private static String run(String... arguments) throws Exception {
        List<String> command = new ArrayList<>(List.of(System.getenv("INTEROP_CORESTAGE")));
        command.addAll(List.of(arguments));
        command.add("--timeout=" + Check.PATIENCE_MILLIS + "ms");
        Process process = new ProcessBuilder(command).redirectErrorStream(true).start();
        String output = new String(process.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
        equal(0, process.waitFor(), command + " said " + output + "; its exit code");
        return output.replaceAll(" +", " ");
    }

    private static String status() throws Exception {
        try {
            return run("status");
        } catch (AssertionError failed) {
            throw new IllegalStateException(failed.getMessage(), failed);
        }
    }

    private static void shows(String output, String wanted) {
        require(output.contains(wanted), "\"" + wanted + "\" is in " + output);
    }
}
