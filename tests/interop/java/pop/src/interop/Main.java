package interop;

import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.fails;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;

import java.util.List;
import java.util.stream.Stream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageRequestMode;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.RequestCode;
import org.apache.rocketmq.remoting.protocol.header.NotificationRequestHeader;
import org.apache.rocketmq.remoting.protocol.header.NotificationResponseHeader;

/** The 5.x remoting client as a consumer in POP mode, and as a producer that recalls. */
public final class Main {
    private Main() {}

    public static void main(String[] names) throws InterruptedException {
        Runner.run(names, Main.class);
    }

    @Scenario
    static void popSharesOneQueue(Fixture f) throws Exception {
        f.createTopic(1);
        setMode(f, MessageRequestMode.POP);
        Inbox all = new Inbox();
        List<Inbox> own = List.of(new Inbox(), new Inbox());
        for (Inbox inbox : own) {
            consumer(f, "*", (messages, context) -> {
                messages.forEach(inbox::add);
                return all.concurrently().consumeMessage(messages, context);
            });
        }
        DefaultMQProducer producer = f.producer();
        int[] sent = {0};
        awaitEqual(true, () -> {
            producer.send(message(f.topic, "m" + sent[0]++));
            return own.stream().noneMatch(inbox -> inbox.texts().isEmpty());
        }, "that both members get messages");
        all.awaitExactly(Stream.iterate(0, n -> n + 1).limit(sent[0]).map(n -> "m" + n).toList());
        awaitNoLag(f);
    }

    @Scenario
    static void popRetriesAndFilters(Fixture f) throws Exception {
        f.createTopic(4);
        setMode(f, MessageRequestMode.POP);
        DefaultMQProducer producer = f.producer();
        for (String text : List.of("good", "failing", "unwanted")) {
            Message message = message(f.topic, text);
            message.setTags(text);
            producer.send(message);
        }
        Inbox inbox = new Inbox();
        consumer(f, "good || failing", (messages, context) -> {
            inbox.add(messages.get(0));
            boolean fails = body(messages.get(0)).equals("failing") && messages.get(0).getReconsumeTimes() == 0;
            return fails ? ConsumeConcurrentlyStatus.RECONSUME_LATER : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        awaitEqual(2, () -> inbox.of("failing").size(), "the deliveries of the message that fails");
        List<Inbox.Delivery> tries = inbox.of("failing");
        equal(List.of(f.topic, 1), List.of(tries.get(1).message().getTopic(), tries.get(1).reconsumeTimes()), "the retry");
        require(tries.get(1).atMillis() - tries.get(0).atMillis() >= 10_000, "the retry waits for the client's delay");
        inbox.awaitExactly(List.of("good", "failing", "failing"));
        awaitNoLag(f);
    }

    @Scenario
    static void popAndPullTakeTurns(Fixture f) throws Exception {
        f.createTopic(2);
        DefaultMQProducer producer = f.producer();
        Inbox inbox = new Inbox();
        consumer(f, "*", inbox.concurrently());
        List<String> texts = numbered("m", 30);
        List<MessageRequestMode> modes = List.of(MessageRequestMode.PULL, MessageRequestMode.POP, MessageRequestMode.PULL);
        for (int round = 0; round < modes.size(); round++) {
            setMode(f, modes.get(round));
            boolean pops = modes.get(round) == MessageRequestMode.POP;
            awaitEqual(pops, () -> {
                String probe = "probe" + System.nanoTime();
                producer.send(message(f.topic, probe));
                return inbox.awaitFirst(probe).message().getProperty("POP_CK") != null;
            }, "that the consumer pops");
            f.send(producer, 2, texts.subList(10 * round, 10 * round + 10));
        }
        inbox.awaitAll(texts);
        awaitNoLag(f);
    }

    @Scenario
    static void popNotification(Fixture f) throws Exception {
        f.createTopic(2);
        equal(false, isNotified(f, 100), "the notification for an empty topic");
        Message later = message(f.topic, "later");
        later.setDelayTimeMs(1_000);
        f.producer().send(later);
        equal(true, isNotified(f, 20_000), "the notification that waits for a message");
        equal(true, isNotified(f, 0), "the next one, since nothing was taken");
    }

    @Scenario
    static void recall(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        Message never = message(f.topic, "recalled");
        never.setDelayTimeSec(86_400);
        var sent = producer.send(never);
        equal(sent.getMsgId(), producer.recallMessage(f.topic, sent.getRecallHandle()), "the recalled message");

        Message soon = message(f.topic, "delivered");
        soon.setDelayTimeMs(100);
        String handle = producer.send(soon).getRecallHandle();
        equal(List.of("delivered"), bodies(f.awaitStored(0, 1)), "the queue");
        int code = fails(MQBrokerException.class, () -> producer.recallMessage(f.topic, handle)).getResponseCode();
        equal(604, code, "the answer to a late recall");
    }

    private static boolean isNotified(Fixture f, long waitMillis) throws Exception {
        NotificationRequestHeader header = new NotificationRequestHeader();
        header.setConsumerGroup(f.group);
        header.setTopic(f.topic);
        header.setQueueId(-1);
        header.setPollTime(waitMillis);
        header.setBornTime(System.currentTimeMillis());
        RemotingCommand request = RemotingCommand.createRequestCommand(RequestCode.NOTIFICATION, header);
        RemotingCommand answer = Cluster.api().getRemotingClient().invokeSync(Cluster.BROKER, request, Check.PATIENCE_MILLIS);
        equal(0, answer.getCode(), "the answer's code");
        return answer.decodeCommandCustomHeader(NotificationResponseHeader.class).isHasMsg();
    }

    private static void setMode(Fixture f, MessageRequestMode mode) throws Exception {
        Cluster.api().setMessageRequestMode(Cluster.BROKER, f.topic, f.group, mode, -1, Check.PATIENCE_MILLIS);
    }

    private static DefaultMQPushConsumer consumer(Fixture f, String tags, MessageListenerConcurrently listener)
            throws Exception {
        return f.consumer(consumer -> {
            consumer.setClientRebalance(false);
            consumer.subscribe(f.topic, tags);
            consumer.registerMessageListener(listener);
        });
    }

    private static void awaitNoLag(Fixture f) throws InterruptedException {
        awaitEqual(0L, () -> Cluster.api().getConsumeStats(Cluster.BROKER, f.group, Check.PATIENCE_MILLIS)
            .computeTotalDiff(), "the group's lag");
    }
}
