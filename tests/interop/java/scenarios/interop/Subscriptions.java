package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.message;
import static interop.Messages.numbered;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/** Groups whose members subscribe differently, or have one client id. */
final class Subscriptions {
    private static final int QUEUES = 4;

    private Subscriptions() {}

    /** A consumer, and what it has been given. */
    private record Reader(Fixture f, DefaultMQPushConsumer consumer, Inbox inbox) {
        static Reader start(Fixture f, Fixture.Setup setup) throws Exception {
            Inbox inbox = new Inbox();
            return new Reader(f, f.consumer(consumer -> {
                setup.apply(consumer);
                consumer.registerMessageListener(inbox.concurrently());
            }), inbox);
        }

        static Reader of(Fixture f, MessageSelector selector) throws Exception {
            return start(f, consumer -> consumer.subscribe(f.topic, selector));
        }

        /** A client takes up queues one by one, so until it has all of them, two would say nothing of its share. */
        Reader withAllQueues() throws InterruptedException {
            awaitEqual(QUEUES, () -> queues().size(), "the queues of the only member");
            return this;
        }

        @SuppressWarnings("deprecation")
        Set<Integer> queues() {
            return consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet().stream()
                .filter(queue -> queue.getTopic().equals(f.topic))
                .map(MessageQueue::getQueueId).collect(Collectors.toSet());
        }

        @SuppressWarnings("deprecation")
        void commit(int queueId, long offset) throws Exception {
            consumer.getDefaultMQPushConsumerImpl().getOffsetStore()
                .updateConsumeOffsetToBroker(f.queue(queueId), offset, false);
        }

        /** Those of one message for each queue that lie in its queues. */
        List<String> share(List<String> round) {
            return queues().stream().map(round::get).toList();
        }
    }

    private static void awaitHalves(Reader first, Reader second) throws InterruptedException {
        await("two queues for each", () -> List.of(first.queues(), second.queues()),
            shares -> shares.get(0).size() == 2 && shares.get(1).size() == 2
                && shares.stream().flatMap(Set::stream).distinct().count() == QUEUES);
    }

    /** One message to each queue. */
    private static List<String> sendRound(Fixture f, DefaultMQProducer producer, String name, String tag)
        throws Exception {
        List<String> texts = numbered(name, QUEUES);
        for (int id = 0; id < QUEUES; id++) {
            Message tagged = message(f.topic, texts.get(id));
            tagged.setTags(tag);
            producer.send(tagged, f.queue(id));
        }
        return texts;
    }

    private static void awaitLag(Fixture f, long lag) throws InterruptedException {
        awaitEqual(lag, () -> Cluster.api().getConsumeStats(Cluster.BROKER, f.group, f.topic, Check.PATIENCE_MILLIS)
            .getOffsetTable().values().stream().mapToLong(it -> it.getBrokerOffset() - it.getConsumerOffset()).sum(),
            "the lag");
    }

    /** The visitor sorts last and gets no queue, so nothing makes the first member renew its subscription. */
    @Scenario
    static void subscriptionOutlivesVisitor(Fixture f) throws Exception {
        f.createTopic(1);
        Reader paid = Reader.start(f, consumer -> {
            consumer.setInstanceName("a-" + f.topic);
            consumer.subscribe(f.topic, "paid");
        });
        awaitEqual(Set.of(0), paid::queues, "the first member's queues");
        Reader debug = Reader.start(f, consumer -> {
            consumer.setInstanceName("b-" + f.topic);
            consumer.subscribe(f.topic, "debug");
        });
        awaitEqual(2, () -> Cluster.members(f.group).size(), "the number of members");
        debug.consumer.shutdown();
        awaitEqual(1, () -> Cluster.members(f.group).size(), "the number of members");
        DefaultMQProducer producer = f.producer();
        for (String text : numbered("paid", 8)) {
            Message tagged = message(f.topic, text);
            tagged.setTags("paid");
            producer.send(tagged);
            paid.inbox.awaitFirst(text);
        }
    }

    @Scenario
    static void subscriptionRollsByTag(Fixture f) throws Exception {
        roll(f, MessageSelector.byTag("old"), MessageSelector.byTag("new"));
    }

    @Scenario
    static void subscriptionRollsBySql(Fixture f) throws Exception {
        roll(f, MessageSelector.bySql("TAGS = 'old'"), MessageSelector.bySql("TAGS = 'new'"));
    }

    private static void roll(Fixture f, MessageSelector from, MessageSelector to) throws Exception {
        f.createTopic(QUEUES);
        DefaultMQProducer producer = f.producer();
        Reader before = Reader.of(f, from).withAllQueues();
        Reader after = Reader.of(f, to);
        awaitHalves(before, after);
        List<String> wanted = sendRound(f, producer, "new", "new");
        List<String> old = sendRound(f, producer, "old", "old");
        List<String> later = sendRound(f, producer, "later", "new");
        before.inbox.awaitExactly(before.share(old));
        after.inbox.awaitAll(after.share(later));
        // Three messages from the first in the old member's queues, and two from the second in the new one's.
        awaitLag(f, 2 * 3 + 2 * 2);

        before.consumer.shutdown();
        after.inbox.awaitAll(Stream.concat(wanted.stream(), later.stream()).toList());
        awaitLag(f, 0);
        require(after.inbox.texts().stream().noneMatch(old::contains), "no member gets what it does not take");
    }

    /** No queue changes hands, so the member that passed a message over must be brought back to it. */
    @Scenario
    static void subscriptionChangesInPlace(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        DefaultMQProducer producer = f.producer();
        Reader early = Reader.of(f, MessageSelector.byTag("old || new")).withAllQueues();
        Reader late = Reader.of(f, MessageSelector.byTag("old"));
        awaitHalves(early, late);
        List<String> wanted = sendRound(f, producer, "new", "new");
        late.inbox.awaitAll(late.share(sendRound(f, producer, "old", "old")));
        awaitLag(f, 2 * 2);
        // The stored offset does not show that the commit has come, so send one and wait for its answer.
        for (int id : late.queues()) {
            late.commit(id, 2);
        }

        late.consumer.subscribe(f.topic, "old || new");
        late.inbox.awaitAll(late.share(wanted));
        awaitLag(f, 0);
    }

    @Scenario
    static void subscriptionToOtherTopic(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        String other = f.topic + "-other";
        Cluster.createTopic(other, QUEUES, Cluster.READ_WRITE);
        Reader reader = Reader.of(f, MessageSelector.byTag("*")).withAllQueues();
        Reader stranger = Reader.start(f, consumer -> {
            consumer.unsubscribe(f.topic);
            consumer.subscribe(other, "*");
        });
        awaitEqual(2, () -> Cluster.members(f.group).size(), "the number of members");
        awaitEqual(2, () -> reader.queues().size(), "the queues of the only member that reads the topic");
        List<String> round = sendRound(f, f.producer(), "any", "any");
        reader.inbox.awaitExactly(reader.share(round));
        awaitLag(f, 2);
        stranger.consumer.shutdown();
        reader.inbox.awaitAll(round);
    }

    @Scenario
    static void sharedClientId(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        List<Reader> twins = new ArrayList<>();
        for (int n = 0; n < 2; n++) {
            twins.add(Reader.start(f, consumer -> {
                consumer.setInstanceName(f.topic);
                // As in another process, the second does not find the first one's connections.
                MQClientManager.getInstance().removeClientFactory(consumer.buildMQClientId());
            }));
            if (n == 0) {
                twins.get(0).withAllQueues();
            }
        }
        awaitHalves(twins.get(0), twins.get(1));
        List<String> round = sendRound(f, f.producer(), "any", "any");
        for (Reader twin : twins) {
            twin.inbox.awaitAll(twin.share(round));
        }
        var online = Cluster.api().getConsumerConnectionList(Cluster.BROKER, f.group, Check.PATIENCE_MILLIS);
        equal(2, online.getConnectionSet().size(), "the connections");
    }
}
