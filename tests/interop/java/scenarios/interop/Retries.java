package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;

import java.util.List;
import java.util.function.Predicate;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Retries and dead letters. In the suite's table, delay level N is N seconds. */
final class Retries {
    private Retries() {}

    /** Starts a consumer that fails each message that {@code failing} picks, asking for this delay level. */
    private static Inbox failingConsumer(Fixture f, int delayLevel, Predicate<MessageExt> failing) throws Exception {
        f.createTopic(1);
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.setMaxReconsumeTimes(2);
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                inbox.add(messages.get(0));
                context.setDelayLevelWhenNextConsume(delayLevel);
                return failing.test(messages.get(0))
                    ? ConsumeConcurrentlyStatus.RECONSUME_LATER : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        });
        Cluster.awaitRoute("%RETRY%" + f.group, 1);
        return inbox;
    }

    private static MessageExt awaitDeadLetter(Fixture f) throws InterruptedException {
        List<MessageExt> dead = await("a dead letter", () -> Cluster.read("%DLQ%" + f.group, 0), all -> !all.isEmpty());
        equal(List.of("poison"), bodies(dead), "the dead letters");
        equal(f.topic, dead.get(0).getProperty("RETRY_TOPIC"), "RETRY_TOPIC");
        return dead.get(0);
    }

    private static List<Integer> counts(Inbox inbox, String text) {
        return inbox.of(text).stream().map(Inbox.Delivery::reconsumeTimes).toList();
    }

    @Scenario
    static void retryThenDeadLetter(Fixture f) throws Exception {
        Inbox inbox = failingConsumer(f, 0, received -> body(received).equals("poison"));
        DefaultMQProducer producer = f.producer();
        Message poison = message(f.topic, "poison");
        poison.setTags("bad");
        poison.putUserProperty("own", "kept");
        SendResult sent = producer.send(poison);
        producer.send(message(f.topic, "healthy"));

        MessageExt dead = awaitDeadLetter(f);
        equal(3, dead.getReconsumeTimes(), "the dead letter's reconsume times");
        equal(sent.getOffsetMsgId(), dead.getProperty("ORIGIN_MESSAGE_ID"), "ORIGIN_MESSAGE_ID");
        equal(List.of(0), counts(inbox, "healthy"), "the healthy message's deliveries");
        equal(List.of(0, 1, 2), counts(inbox, "poison"), "the poison's deliveries");
        List<Inbox.Delivery> tries = inbox.of("poison");
        for (int i = 1; i < tries.size(); i++) {
            MessageExt again = tries.get(i).message();
            equal(List.of(f.topic, sent.getMsgId(), "bad", "kept"),
                List.of(again.getTopic(), again.getMsgId(), again.getTags(), again.getProperty("own")), "a retry");
            tries.get(i).requireNotBefore(tries.get(i - 1).atMillis() + (2 + i) * 1000L);
        }
    }

    @Scenario
    static void retryAtChosenLevel(Fixture f) throws Exception {
        Inbox inbox = failingConsumer(f, 5, received -> received.getReconsumeTimes() == 0);
        String text = "compressed ".repeat(1000);
        f.producer().send(message(f.topic, text));
        awaitEqual(List.of(0, 1), () -> counts(inbox, text), "the deliveries");
        inbox.of(text).get(1).requireNotBefore(inbox.of(text).get(0).atMillis() + 5000);
    }

    @Scenario
    static void deadLetterAtOnce(Fixture f) throws Exception {
        Inbox inbox = failingConsumer(f, -1, received -> true);
        f.producer().send(message(f.topic, "poison"));
        equal(1, awaitDeadLetter(f).getReconsumeTimes(), "the dead letter's reconsume times");
        equal(List.of(0), counts(inbox, "poison"), "the deliveries");
    }

    /** The orderly consumer retries in place, then sends to the retry topic, which must divert it. */
    @Scenario
    static void orderlyRetry(Fixture f) throws Exception {
        f.createTopic(1);
        f.send(f.producer(), 1, List.of("first", "poison", "last"));
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.setMaxReconsumeTimes(2);
            consumer.setSuspendCurrentQueueTimeMillis(50);
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                inbox.add(messages.get(0));
                return body(messages.get(0)).equals("poison")
                    ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT : ConsumeOrderlyStatus.SUCCESS;
            });
        });
        awaitDeadLetter(f);
        inbox.awaitFirst("last");
        equal(List.of("first", "poison", "poison", "poison", "last"), inbox.texts(), "the deliveries");
    }
}
