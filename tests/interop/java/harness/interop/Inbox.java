package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.sorted;

import java.util.Collection;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.common.message.MessageExt;

/** What a consumer was given, in order of arrival. */
final class Inbox {
    /** The count is copied because an orderly consumer raises it in the same message object. */
    record Delivery(MessageExt message, long atMillis, int reconsumeTimes) {
        /** The store time also catches an early message that a slow consumer was late to see. */
        void requireNotBefore(long dueMillis) {
            long early = dueMillis - Math.min(atMillis, message.getStoreTimestamp());
            require(early <= 0, "never early, but by " + early + " ms: " + message);
        }
    }

    private final List<Delivery> deliveries = new CopyOnWriteArrayList<>();

    void add(MessageExt message) {
        deliveries.add(new Delivery(message, System.currentTimeMillis(), message.getReconsumeTimes()));
    }

    MessageListenerConcurrently concurrently() {
        return (messages, context) -> {
            messages.forEach(this::add);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    }

    MessageListenerOrderly orderly() {
        return (messages, context) -> {
            messages.forEach(this::add);
            return ConsumeOrderlyStatus.SUCCESS;
        };
    }

    List<MessageExt> messages() {
        return deliveries.stream().map(Delivery::message).toList();
    }

    List<String> texts() {
        return bodies(messages());
    }

    List<Delivery> of(String text) {
        return deliveries.stream().filter(delivery -> body(delivery.message()).equals(text)).toList();
    }

    Delivery awaitFirst(String text) throws InterruptedException {
        awaitAll(List.of(text));
        return of(text).get(0);
    }

    void awaitAll(Collection<String> expected) throws InterruptedException {
        await("no message to be missing", () -> {
            Set<String> missing = new TreeSet<>(expected);
            texts().forEach(missing::remove);
            return missing;
        }, Set::isEmpty);
    }

    /** Waits for these, and requires that nothing else came and nothing came twice. */
    void awaitExactly(Collection<String> expected) throws InterruptedException {
        awaitAll(expected);
        equal(sorted(expected), sorted(texts()), "the delivered messages");
    }
}
