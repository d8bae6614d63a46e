package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Messages.message;

import java.util.List;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** A consumer whose send-back fails sends the message to its retry topic itself. */
final class Resends {
    private Resends() {}

    /** Near the most that a send may have, with room for what the producer and the broker add to it. */
    private static final String LONG_PROPERTY = "v".repeat(31_500);

    @Scenario
    static void resendGetsEveryRetry(Fixture f) throws Exception {
        f.createTopic(1);
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.setMaxReconsumeTimes(2);
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                inbox.add(messages.get(0));
                // No message lies there, so the broker refuses the send-back.
                messages.get(0).setCommitLogOffset(Long.MAX_VALUE);
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            });
        });
        Cluster.awaitRoute("%RETRY%" + f.group, 1);
        Message poison = message(f.topic, "poison");
        poison.putUserProperty("own", LONG_PROPERTY);
        f.producer().send(poison);

        List<MessageExt> dead = await("a dead letter", () -> Cluster.read("%DLQ%" + f.group, 0), all -> !all.isEmpty());
        equal(List.of(0, 1, 2), inbox.of("poison").stream().map(Inbox.Delivery::reconsumeTimes).toList(), "the deliveries");
        equal(3, dead.get(0).getReconsumeTimes(), "the dead letter's reconsume times");
    }
}
