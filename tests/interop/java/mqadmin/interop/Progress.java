package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.numbered;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;

/** Consumers and producers: who they are, how far they have come, and moving them. */
final class Progress {
    private Progress() {}

    @Scenario
    @Covers({"consumerConnection", "consumerStatus", "consumerProgress", "producerConnection", "producer", "statsAll",
        "brokerConsumeStats"})
    static void clientsOnline(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(2);
        DefaultMQProducer producer = f.producer();
        f.send(producer, 2, numbered("m", 5));
        f.consume().awaitAll(numbered("m", 5));
        awaitEqual(5L, () -> Cluster.committed(f.group, f.topic, 2), "the committed offsets");
        String consumer = Cluster.members(f.group).get(0);

        tool.prints("consumerConnection -g @GROUP", "^" + consumer + " 127.0.0.1:\\d+ JAVA V", "^@TOPIC \\*$",
            "^ConsumeType: CONSUME_PASSIVELY$", "^MessageModel: CLUSTERING$",
            "^ConsumeFromWhere: CONSUME_FROM_FIRST_OFFSET$");
        tool.prints("consumerStatus -g @GROUP", "^1 " + consumer + " V", "^Rebalance OK$");
        tool.prints("consumerStatus -g @GROUP -i " + consumer, "^consumerGroup ?: @GROUP$", "^@TOPIC @NAME 0 3$");
        tool.prints("consumerProgress -g @GROUP -s true", "^@TOPIC @NAME 0 3 3 [\\d.]+ 0 ", "^@TOPIC @NAME 1 2 2 ",
            "Diff Total: 0$");
        tool.prints("consumerProgress", "^@GROUP 1 V\\w+ PUSH CLUSTERING \\d+ 0$");
        tool.prints("brokerConsumeStats -b @BROKER", "^@TOPIC @GROUP @NAME 0 3 3 0 ", "^Diff Total: \\d+$");
        tool.prints("topicList -c", "^@CLUSTER @TOPIC @GROUP$");
        tool.comesToPrint("statsAll -t @TOPIC", "^@TOPIC @GROUP 0 \\d+\\.\\d\\d \\d+\\.\\d\\d 5 5$");
        String client = producer.buildMQClientId();
        tool.comesToPrint("producerConnection -t @TOPIC -g producer-@TOPIC",
            "^0001 " + client + " 127.0.0.1:\\d+ JAVA V");
        tool.prints("producer -b @BROKER", "^producer group \\(producer-@TOPIC\\) instance : clientId=" + client);
    }

    @Scenario
    @Covers("setConsumeMode")
    static void onlyFiveConsumeMode(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 5));
        tool.prints("setConsumeMode -c @CLUSTER -t @TOPIC -g @GROUP -m POP", "^set consume mode to @BROKER success");
        new Wire(Wire.POP_MESSAGE).with("consumerGroup", f.group).with("topic", f.topic).with("queueId", -1)
            .with("maxMsgNums", 2).with("invisibleTime", 3_600_000).with("pollTime", 0).expect(Wire.SUCCESS, "a pop");
        tool.prints("consumerProgress -g @GROUP -t @TOPIC", "Diff Total: 5$", "Inflight Total: 2$");
    }

    @Scenario
    static void resetOnline(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(2);
        f.send(f.producer(), 2, numbered("m", 4));
        Inbox inbox = f.consume();
        inbox.awaitExactly(numbered("m", 4));
        tool.comesToPrint("consumerProgress -g @GROUP", "^@TOPIC @NAME 0 2 2 ", "^@TOPIC @NAME 1 2 2 ");
        tool.prints("resetOffsetByTime -g @GROUP -t @TOPIC -s 1", "^@NAME 0 0$", "^@NAME 1 0$");
        awaitEqual(true, () -> numbered("m", 4).stream().allMatch(text -> inbox.of(text).size() >= 2),
            "a second delivery");
    }

    @Scenario
    @Covers({"resetOffsetByTime", "skipAccumulatedMessage", "cloneGroupOffset"})
    static void resetOffline(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 6));
        f.awaitStored(0, 6);
        haveConsumed(f, 4);
        tool.prints("consumerProgress -g @GROUP", "^@TOPIC @NAME 0 6 4 2 ", "Diff Total: 2$");
        tool.prints("cloneGroupOffset -s @GROUP -d copy-@GROUP -t @TOPIC", "^clone group offset success");
        equal(4L, Cluster.committed("copy-" + f.group, f.topic, 1), "the cloned offset");
        tool.prints("resetOffsetByTime -g @GROUP -t @TOPIC -s 1", "^@NAME 0 6 4 0 0$");
        equal(0L, Cluster.committed(f.group, f.topic, 1), "the offset after a reset");
        tool.prints("skipAccumulatedMessage -g @GROUP -t @TOPIC", "^@NAME 0 6 0 6 6$");
        equal(6L, Cluster.committed(f.group, f.topic, 1), "the offset after a skip");
    }

    @Scenario
    static void onlyFiveResetOneQueue(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 6));
        haveConsumed(f, 4);
        tool.prints("resetOffsetByTime -g @GROUP -t @TOPIC -s 1 -b @BROKER -q 0 -o 2", "^reset consumer offset to 2$");
        equal(2L, Cluster.committed(f.group, f.topic, 1), "the offset after a reset");
    }

    /** Request 400. The 4.9 client lacks the setter. */
    @Scenario
    static void onlyFiveBrokerAssignsQueues(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(2);
        var setter = DefaultMQPushConsumer.class.getMethod("setClientRebalance", boolean.class);
        List<Inbox> inboxes = List.of(new Inbox(), new Inbox());
        for (Inbox inbox : inboxes) {
            DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(f.group);
            setter.invoke(consumer, false);
            f.start(consumer, it -> it.registerMessageListener(inbox.concurrently()));
        }
        DefaultMQProducer producer = f.producer();
        List<String> sent = new ArrayList<>();
        await("each member to have one queue", () -> {
            List<String> round = numbered("round" + sent.size(), 2);
            sent.addAll(round);
            f.send(producer, 2, round);
            await("the round", () -> inboxes.stream().flatMap(it -> it.texts().stream()).toList(),
                all -> all.containsAll(round));
            return inboxes.stream().map(it -> it.texts().stream().filter(round::contains).count()).toList();
        }, List.of(1L, 1L)::equals);
        tool.prints("consumerStatus -g @GROUP", "^Rebalance OK$");
    }

    /**
     * The monitor reports groups that are online to the client's log, first after 20 seconds.
     * It ends with this JVM.
     */
    @Scenario
    @Covers("startMonitoring")
    static void monitoring(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 6));
        f.awaitStored(0, 6);
        haveConsumed(f, 4);
        f.consumer(paused -> {
            paused.registerMessageListener(new Inbox().concurrently());
            paused.suspend();
        });
        tool.prints("startMonitoring");
        String report = tool.fill("consumerGroup=@GROUP, topic=@TOPIC, undoneMsgsTotal=2,");
        awaitEqual(true, () -> logs().contains(report), "a report of " + report);
    }

    /** Leaves the group as a consumer does that has stopped at this offset of the first queue. */
    static void haveConsumed(Fixture f, int offset) throws Exception {
        new Wire(Wire.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP).carrying("{\"groupName\":\"" + f.group + "\"}")
            .expect(Wire.SUCCESS, "a new group");
        Cluster.createTopic("%RETRY%" + f.group, 1, Cluster.READ_WRITE);
        new Wire(Wire.UPDATE_CONSUMER_OFFSET).with("consumerGroup", f.group).with("topic", f.topic).with("queueId", 0)
            .with("commitOffset", offset).expect(Wire.SUCCESS, "a commit");
    }

    private static String logs() throws IOException {
        StringBuilder logs = new StringBuilder();
        try (Stream<Path> files = Files.walk(Mqadmin.HOME.resolve("logs"))) {
            for (Path file : files.filter(Files::isRegularFile).toList()) {
                logs.append(new String(Files.readAllBytes(file), StandardCharsets.UTF_8));
            }
        }
        return logs.toString();
    }
}
