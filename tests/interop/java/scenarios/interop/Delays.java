package interop;

import static interop.Check.equal;
import static interop.Check.fails;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;

/** Delay levels and timers. In the suite's table of six levels, level N is N seconds. */
final class Delays {
    private Delays() {}

    @Scenario
    static void delayLevels(Fixture f) throws Exception {
        f.createTopic(2);
        Inbox inbox = f.consume();
        DefaultMQProducer producer = f.producer();
        Map<String, Long> due = new HashMap<>();
        for (int level : new int[] {18, 4, 2, 1, 0}) {
            Message delayed = message(f.topic, "level" + level);
            delayed.setDelayTimeLevel(level);
            delayed.setTags("later");
            delayed.putUserProperty("own", "kept");
            due.put(body(delayed), System.currentTimeMillis() + Math.min(level, 6) * 1000L);
            producer.send(delayed, f.queue(1));
        }
        inbox.awaitExactly(due.keySet());
        for (var entry : due.entrySet()) {
            Inbox.Delivery delivery = inbox.awaitFirst(entry.getKey());
            delivery.requireNotBefore(entry.getValue());
            MessageExt got = delivery.message();
            equal(List.of(f.topic, 1, "later", "kept"),
                List.of(got.getTopic(), got.getQueueId(), got.getTags(), got.getProperty("own")), entry.getKey());
        }
    }

    @Scenario
    static void delayKeepsOrder(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        List<String> texts = numbered("delayed", 50);
        for (String text : texts) {
            Message delayed = message(f.topic, text);
            delayed.setDelayTimeLevel(1);
            producer.send(delayed);
        }
        equal(texts, bodies(f.awaitStored(0, 50)), "the queue");
    }

    /** These are the properties behind 5.x's setDelayTimeSec, setDelayTimeMs and setDeliverTimeMs. */
    @Scenario
    static void timers(Fixture f) throws Exception {
        f.createTopic(1);
        Inbox inbox = f.consume();
        DefaultMQProducer producer = f.producer();
        long now = System.currentTimeMillis();
        producer.send(timer(f, "tomorrow", "TIMER_DELAY_SEC", 86_400));
        producer.send(timer(f, "seconds", "TIMER_DELAY_SEC", 3));
        producer.send(timer(f, "millis", "TIMER_DELAY_MS", 2500));
        producer.send(timer(f, "instant", "TIMER_DELIVER_MS", now + 4321));
        producer.send(timer(f, "past", "TIMER_DELIVER_MS", now - 60_000));
        inbox.awaitExactly(List.of("seconds", "millis", "instant", "past"));
        inbox.awaitFirst("seconds").requireNotBefore(now + 3000);
        inbox.awaitFirst("millis").requireNotBefore(now + 2500);
        inbox.awaitFirst("instant").requireNotBefore(now + 4321);

        Message tooFar = timer(f, "next year", "TIMER_DELAY_SEC", 365 * 86_400);
        int code = fails(MQBrokerException.class, () -> producer.send(tooFar, f.queue(0))).getResponseCode();
        equal(Wire.MESSAGE_ILLEGAL, code, "the answer to a timer past timerMaxDelaySec");
    }

    private static Message timer(Fixture f, String text, String property, long value) {
        Message timed = message(f.topic, text);
        MessageAccessor.putProperty(timed, property, Long.toString(value));
        return timed;
    }
}
