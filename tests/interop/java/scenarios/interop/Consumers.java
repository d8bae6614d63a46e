package interop;

import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;

import java.util.ArrayList;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageExt;

/** Push consumers. */
final class Consumers {
    private Consumers() {}

    @Scenario
    static void push(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        List<String> texts = numbered("push", 200);
        f.send(producer, 4, texts.subList(0, 160));
        Inbox inbox = f.consume();
        inbox.awaitExactly(texts.subList(0, 160));
        f.send(producer, 4, texts.subList(160, 200));
        inbox.awaitExactly(texts);
        for (MessageExt received : inbox.messages()) {
            equal(texts.get((int) received.getQueueOffset() * 4 + received.getQueueId()), body(received), "place");
        }
        awaitEqual(200L, () -> Cluster.committed(f.group, f.topic, 4), "the committed offsets");
    }

    @Scenario
    static void pushResumes(Fixture f) throws Exception {
        f.createTopic(2);
        DefaultMQProducer producer = f.producer();
        f.send(producer, 2, numbered("before", 10));
        Inbox first = new Inbox();
        DefaultMQPushConsumer leaver = f.consumer(consumer -> consumer.registerMessageListener(first.concurrently()));
        first.awaitExactly(numbered("before", 10));
        awaitEqual(10L, () -> Cluster.committed(f.group, f.topic, 2), "the committed offsets");
        leaver.shutdown();
        f.send(producer, 2, numbered("after", 10));
        f.consume().awaitExactly(numbered("after", 10));
    }

    @Scenario
    static void ordered(Fixture f) throws Exception {
        f.createTopic(4);
        Inbox inbox = new Inbox();
        f.consumer(consumer -> consumer.registerMessageListener(inbox.orderly()));
        DefaultMQProducer producer = f.producer();
        List<String> all = new ArrayList<>();
        for (int step = 0; step < 20; step++) {
            for (int order = 0; order < 6; order++) {
                String text = numbered("order" + order, 20).get(step);
                producer.send(message(f.topic, text), (queues, m, key) -> queues.get((int) key % queues.size()), order);
                all.add(text);
            }
        }
        inbox.awaitExactly(all);
        for (int order = 0; order < 6; order++) {
            String prefix = "order" + order;
            equal(numbered(prefix, 20), inbox.texts().stream().filter(t -> t.startsWith(prefix)).toList(), prefix);
        }
    }

    @Scenario
    static void broadcast(Fixture f) throws Exception {
        f.createTopic(4);
        List<Inbox> inboxes = List.of(new Inbox(), new Inbox());
        for (Inbox inbox : inboxes) {
            f.consumer(consumer -> {
                // The enum's package differs between the client lines.
                consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
                consumer.registerMessageListener(inbox.concurrently());
            });
        }
        List<String> texts = numbered("all", 20);
        f.send(f.producer(), 4, texts);
        for (Inbox inbox : inboxes) {
            inbox.awaitExactly(texts);
        }
    }
}
