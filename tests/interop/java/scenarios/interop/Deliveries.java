package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.numbered;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageQueue;

/** Consumers that keep running, with their offsets and locks in memory, while the broker loses or drops what they name. */
@SuppressWarnings("deprecation") // A producer's own query is the simplest way to see that it has reconnected.
final class Deliveries {
    private static final int DELETE_TOPIC_IN_BROKER = 215;

    private Deliveries() {}

    /** A push, a broadcast and a lite pull consumer of one topic. */
    private static final class Readers {
        private final Inbox pushed;
        private final Inbox broadcast = new Inbox();
        private final Inbox polled = new Inbox();
        private final DefaultLitePullConsumer lite;

        Readers(Fixture f) throws Exception {
            pushed = f.consume();
            f.start(new DefaultMQPushConsumer(f.group + "-all"), consumer -> {
                consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
                consumer.registerMessageListener(broadcast.concurrently());
            });
            lite = Cluster.configure(new DefaultLitePullConsumer(f.group + "-lite"));
            lite.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            lite.subscribe(f.topic, "*");
            lite.start();
            f.onClose(lite::shutdown);
        }

        void awaitAll(List<String> texts) throws InterruptedException {
            pushed.awaitAll(texts);
            broadcast.awaitAll(texts);
            await("the lite pull consumer", () -> {
                lite.poll(100).forEach(polled::add);
                return polled.texts();
            }, all -> all.containsAll(texts));
        }
    }

    @Scenario
    static void topicMadeAgain(Fixture f) throws Exception {
        f.createTopic(1);
        Readers readers = new Readers(f);
        DefaultMQProducer producer = f.producer();
        f.send(producer, 1, numbered("old", 20));
        readers.awaitAll(numbered("old", 20));
        awaitEqual(20L, () -> Cluster.committed(f.group, f.topic, 1), "the committed offset");

        Wire.succeeded(new Wire(DELETE_TOPIC_IN_BROKER).with("topic", f.topic).call());
        f.createTopic(1);
        f.send(producer, 1, numbered("new", 10));
        readers.awaitAll(numbered("new", 10));

        Inbox latecomer = new Inbox();
        f.start(new DefaultMQPushConsumer(f.group + "-late"), consumer -> {
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
            consumer.registerMessageListener(latecomer.concurrently());
        });
        latecomer.awaitExactly(numbered("new", 10));
    }

    @Scenario
    static void powerCut(Fixture f) throws Exception {
        f.createTopic(1);
        Readers readers = new Readers(f);
        DefaultMQProducer producer = f.producer();
        f.send(producer, 1, numbered("kept", 10));
        readers.awaitAll(numbered("kept", 10));
        Cluster.order("stop-syncing");
        await("the producer to be back", () -> producer.maxOffset(f.queue(0)), end -> true);
        f.send(producer, 1, numbered("lost", 20));
        readers.awaitAll(numbered("lost", 20));

        Cluster.order("cut-power");
        await("the producer to be back", () -> producer.maxOffset(f.queue(0)), end -> true);
        f.send(producer, 1, numbered("later", 50));
        readers.awaitAll(numbered("later", 50));
        Inbox everything = new Inbox();
        f.start(new DefaultMQPushConsumer(f.group + "-late"), it -> it.registerMessageListener(everything.concurrently()));
        List<String> stored = new ArrayList<>(numbered("kept", 10));
        stored.addAll(numbered("later", 50));
        everything.awaitExactly(stored);
    }

    @Scenario
    static void lockSurvivesRestart(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        List<String> steps = numbered("step", 60);
        Inbox owner = new Inbox();
        Inbox rival = new Inbox();
        AtomicInteger attempts = new AtomicInteger();
        consumeInOrder(f, owner, new AtomicInteger());
        f.send(producer, 1, steps.subList(0, 20));
        owner.awaitAll(steps.subList(0, 20));
        DefaultMQPushConsumer second = consumeInOrder(f, rival, attempts);

        for (String signal : List.of("SIGTERM", "SIGKILL")) {
            Cluster.restartBroker(signal);
            int goal = attempts.get() + 3;
            await("the rival to try for the lock", () -> {
                Cluster.instance(second).sendHeartbeatToAllBrokerWithLock();
                Cluster.instance(second).doRebalance();
                return attempts.get();
            }, count -> count >= goal);
        }
        await("the producer to be back", () -> producer.maxOffset(f.queue(0)), end -> true);
        f.send(producer, 1, steps.subList(20, 60));
        owner.awaitAll(steps);
        equal(steps, owner.texts(), "the owner's messages");
        require(rival.texts().isEmpty(), "the rival got nothing, but it got " + rival.texts());
    }

    /** Wants every queue, whoever else is in the group. */
    private static DefaultMQPushConsumer consumeInOrder(Fixture f, Inbox inbox, AtomicInteger attempts) throws Exception {
        return f.consumer(consumer -> {
            consumer.setAllocateMessageQueueStrategy(new AllocateMessageQueueAveragely() {
                @Override
                public List<MessageQueue> allocate(String group, String own, List<MessageQueue> all, List<String> ids) {
                    attempts.addAndGet(all.contains(f.queue(0)) ? 1 : 0);
                    return all;
                }
            });
            consumer.registerMessageListener(inbox.orderly());
        });
    }
}
