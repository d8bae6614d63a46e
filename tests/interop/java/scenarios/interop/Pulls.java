package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.PullCallback;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageQueue;

/** Pull and lite-pull consumers. */
@SuppressWarnings("deprecation") // The plain pull consumer is deprecated, and still widely used.
final class Pulls {
    private Pulls() {}

    static org.apache.rocketmq.client.consumer.DefaultMQPullConsumer puller(Fixture f) throws MQClientException {
        var consumer = Cluster.configure(new org.apache.rocketmq.client.consumer.DefaultMQPullConsumer(f.group));
        consumer.setConsumerPullTimeoutMillis(Check.PATIENCE_MILLIS);
        consumer.start();
        f.onClose(consumer::shutdown);
        return consumer;
    }

    private static void expect(PullResult result, PullStatus status, long next, long max) {
        equal(List.of(status, next, 0L, max),
            List.of(result.getPullStatus(), result.getNextBeginOffset(), result.getMinOffset(), result.getMaxOffset()),
            "status and the next, minimum and maximum offsets");
    }

    @Scenario
    static void pull(Fixture f) throws Exception {
        f.createTopic(2);
        List<String> texts = numbered("pull", 10);
        f.send(f.producer(), 1, texts);
        var consumer = puller(f);
        MessageQueue queue = f.queue(0);
        equal(Set.of(queue, f.queue(1)), consumer.fetchSubscribeMessageQueues(f.topic), "queues");
        awaitEqual(10L, () -> consumer.maxOffset(queue), "the maximum offset");
        equal(0L, consumer.minOffset(queue), "the minimum offset");

        PullResult middle = consumer.pull(queue, "*", 3, 4);
        expect(middle, PullStatus.FOUND, 7, 10);
        equal(texts.subList(3, 7), bodies(middle.getMsgFoundList()), "bodies");
        expect(consumer.pull(queue, "*", 10, 4), PullStatus.NO_NEW_MSG, 10, 10);
        expect(consumer.pull(queue, "absent", 0, 4), PullStatus.NO_MATCHED_MSG, 10, 10);
        expect(consumer.pull(f.queue(1), "*", 0, 4), PullStatus.NO_NEW_MSG, 0, 0);
        equal(PullStatus.OFFSET_ILLEGAL, consumer.pull(queue, "*", 99, 4).getPullStatus(), "a pull past the end");

        consumer.updateConsumeOffset(queue, 7);
        consumer.getOffsetStore().persist(queue);
        awaitEqual(7L, () -> Cluster.committed(f.group, f.topic, 1), "the committed offset");
    }

    @Scenario
    static void longPoll(Fixture f) throws Exception {
        f.createTopic(2);
        var consumer = puller(f);
        consumer.setBrokerSuspendMaxTimeMillis(1000);
        long start = System.currentTimeMillis();
        expect(consumer.pullBlockIfNotFound(f.queue(0), "*", 0, 1), PullStatus.NO_NEW_MSG, 0, 0);
        require(System.currentTimeMillis() - start >= 1000, "an idle pull is held for its whole time");

        // Held for longer than the scenario waits, so only an arrival can end it.
        consumer.setBrokerSuspendMaxTimeMillis(2L * Check.PATIENCE_MILLIS);
        consumer.setConsumerTimeoutMillisWhenSuspend(3L * Check.PATIENCE_MILLIS);
        CompletableFuture<PullResult> held = new CompletableFuture<>();
        consumer.pullBlockIfNotFound(f.queue(0), "*", 0, 1, new PullCallback() {
            @Override
            public void onSuccess(PullResult result) {
                held.complete(result);
            }

            @Override
            public void onException(Throwable error) {
                held.completeExceptionally(error);
            }
        });
        expect(consumer.pull(f.queue(1), "*", 0, 1), PullStatus.NO_NEW_MSG, 0, 0);
        require(!held.isDone(), "a later pull on the connection overtakes the held one");
        f.send(f.producer(), 1, List.of("wake"));
        PullResult woken = held.get(Check.PATIENCE_MILLIS, TimeUnit.MILLISECONDS);
        expect(woken, PullStatus.FOUND, 1, 1);
        equal(List.of("wake"), bodies(woken.getMsgFoundList()), "bodies");
    }

    @Scenario
    static void litePull(Fixture f) throws Exception {
        f.createTopic(4);
        List<String> texts = numbered("lite", 40);
        f.send(f.producer(), 4, texts);
        DefaultLitePullConsumer consumer = lite(f);
        consumer.subscribe(f.topic, "*");
        consumer.start();
        equal(texts, sorted(poll(consumer, 40)), "bodies");
        consumer.commitSync();
        awaitEqual(40L, () -> Cluster.committed(f.group, f.topic, 4), "the committed offsets");
    }

    @Scenario
    static void litePullSeek(Fixture f) throws Exception {
        f.createTopic(1);
        List<String> texts = numbered("seek", 20);
        f.send(f.producer(), 1, texts);
        DefaultLitePullConsumer consumer = lite(f);
        consumer.start();
        consumer.assign(List.of(f.queue(0)));
        equal(texts, poll(consumer, 20), "bodies");
        consumer.seek(f.queue(0), 15);
        equal(texts.subList(15, 20), poll(consumer, 5), "bodies after the seek");
    }

    private static DefaultLitePullConsumer lite(Fixture f) {
        DefaultLitePullConsumer consumer = Cluster.configure(new DefaultLitePullConsumer(f.group));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAutoCommit(false);
        f.onClose(consumer::shutdown);
        return consumer;
    }

    private static List<String> poll(DefaultLitePullConsumer consumer, int count) throws InterruptedException {
        List<String> polled = new ArrayList<>();
        return await(count + " polled messages", () -> {
            polled.addAll(bodies(consumer.poll(100)));
            return polled;
        }, all -> all.size() >= count);
    }
}
