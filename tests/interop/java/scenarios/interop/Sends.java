package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;
import static interop.Messages.offsetId;
import static interop.Messages.sorted;

import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Every way to send, judged by what the queues then hold. */
final class Sends {
    private Sends() {}

    @Scenario
    static void sendSync(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        for (int i = 0; i < 12; i++) {
            Message sent = message(f.topic, "körper-消息-" + i);
            sent.setTags("tag" + i);
            sent.setKeys(List.of("first" + i, "second" + i));
            sent.setFlag(i - 3);
            sent.putUserProperty("größe", "值 \"" + i + "\"\\\n");
            long before = System.currentTimeMillis();
            SendResult result = producer.send(sent, f.queue(i % 4));
            long after = System.currentTimeMillis();
            equal(SendStatus.SEND_OK, result.getSendStatus(), "status");
            equal(f.queue(i % 4), result.getMessageQueue(), "queue");
            equal((long) i / 4, result.getQueueOffset(), "queue offset");

            MessageExt stored = f.awaitStored(i % 4, i / 4 + 1).get(i / 4);
            equal(body(sent), body(stored), "body");
            equal(f.topic, stored.getTopic(), "topic");
            equal(i % 4, stored.getQueueId(), "queue id");
            equal(i - 3, stored.getFlag(), "flag");
            equal(0, stored.getReconsumeTimes(), "reconsume times");
            for (String name : List.of("TAGS", "KEYS", "UNIQ_KEY", "größe")) {
                equal(sent.getProperty(name), stored.getProperty(name), name);
            }
            equal(Cluster.NAME, stored.getProperty("CLUSTER"), "CLUSTER");
            equal(result.getOffsetMsgId(), offsetId(stored), "offset id");
            equal(UtilAll.crc32(sent.getBody()), stored.getBodyCRC(), "body CRC");
            InetSocketAddress host = (InetSocketAddress) stored.getStoreHost();
            equal(Cluster.BROKER, host.getHostString() + ":" + host.getPort(), "store host");
            equal("127.0.0.1", stored.getBornHostString(), "born host");
            require(before <= stored.getBornTimestamp() && stored.getBornTimestamp() <= stored.getStoreTimestamp()
                && stored.getStoreTimestamp() <= after, "born, then stored, during the send: " + stored);
        }
    }

    @Scenario
    static void sendAsync(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        Map<String, CompletableFuture<SendResult>> replies = new HashMap<>();
        for (String text : numbered("async", 200)) {
            CompletableFuture<SendResult> reply = new CompletableFuture<>();
            replies.put(text, reply);
            producer.send(message(f.topic, text), new SendCallback() {
                @Override
                public void onSuccess(SendResult result) {
                    reply.complete(result);
                }

                @Override
                public void onException(Throwable error) {
                    reply.completeExceptionally(error);
                }
            });
        }
        Map<String, String> acknowledged = new TreeMap<>();
        for (var reply : replies.entrySet()) {
            SendResult result = reply.getValue().get(Check.PATIENCE_MILLIS, TimeUnit.MILLISECONDS);
            acknowledged.put(result.getMessageQueue().getQueueId() + "@" + result.getQueueOffset(), reply.getKey());
        }
        equal(200, acknowledged.size(), "distinct places in the replies");
        awaitEqual(acknowledged, () -> places(f, 4), "the queues");
    }

    /** The bodies in a topic, by {@code queue@offset}. */
    static Map<String, String> places(Fixture f, int queues) throws Exception {
        Map<String, String> places = new TreeMap<>();
        for (int id = 0; id < queues; id++) {
            f.read(id).forEach(stored -> places.put(stored.getQueueId() + "@" + stored.getQueueOffset(), body(stored)));
        }
        return places;
    }

    @Scenario
    static void sendOneway(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        List<String> texts = numbered("oneway", 50);
        for (String text : texts) {
            producer.sendOneway(message(f.topic, text));
        }
        awaitEqual(texts, () -> sorted(bodies(f.read(0))), "the queue");
    }

    @Scenario
    static void sendBatch(Fixture f) throws Exception {
        f.createTopic(2);
        DefaultMQProducer producer = f.producer();
        producer.send(message(f.topic, "single"), f.queue(1));
        List<Message> batch = new ArrayList<>();
        for (String text : numbered("batch", 40)) {
            Message entry = message(f.topic, text);
            entry.setTags("tag-" + text);
            entry.setFlag(batch.size());
            entry.putUserProperty("own", text);
            batch.add(entry);
        }
        SendResult result = producer.send(batch, f.queue(1));
        equal(1L, result.getQueueOffset(), "the batch's first offset");

        List<MessageExt> stored = f.awaitStored(1, 41).subList(1, 41);
        equal(bodies(batch), bodies(stored), "bodies");
        equal(List.of(result.getOffsetMsgId().split(",")), stored.stream().map(Messages::offsetId).toList(), "ids");
        for (int i = 0; i < batch.size(); i++) {
            equal(i, stored.get(i).getFlag(), "flag");
            for (String name : List.of("TAGS", "own")) {
                equal(batch.get(i).getProperty(name), stored.get(i).getProperty(name), name);
            }
        }
        equal(List.of(), f.read(0), "the other queue");
    }

    @Scenario
    static void batchKeepsUniqueKeys(Fixture f) throws Exception {
        f.createTopic(1);
        SendResult result = f.producer().send(List.of(message(f.topic, "one"), message(f.topic, "two")));
        equal(List.of(result.getMsgId().split(",")), f.awaitStored(0, 2).stream().map(MessageExt::getMsgId).toList(),
            "the unique keys");
    }

    @Scenario
    static void sendCompressed(Fixture f) throws Exception {
        f.createTopic(1);
        Inbox inbox = f.consume();
        String text = "squeeze me ".repeat(10_000);
        f.producer().send(message(f.topic, text));
        MessageExt received = await("the message", inbox::messages, all -> !all.isEmpty()).get(0);
        require(text.equals(body(received)), "the inflated body is the one sent");
        require(received.getStoreSize() < text.length() / 10, "stored compressed: " + received.getStoreSize());
    }

    /** Together these are larger than a segment, and each is larger than a pull's byte limit. */
    @Scenario
    static void sendLarge(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        byte[][] sent = new byte[5][4_000_000];
        Random random = new Random(1);
        for (byte[] bytes : sent) {
            random.nextBytes(bytes);
            producer.send(new Message(f.topic, bytes));
        }
        equal(sent, f.awaitStored(0, sent.length).stream().map(Message::getBody).toArray(byte[][]::new), "bodies");
    }

    @Scenario
    static void autoCreateTopic(Fixture f) throws Exception {
        DefaultMQProducer producer = f.producer();
        producer.setDefaultTopicQueueNums(3);
        List<String> texts = numbered("auto", 6);
        for (String text : texts) {
            producer.send(message(f.topic, text));
        }
        Cluster.awaitRoute(f.topic, 3);
        f.consume().awaitExactly(texts);
    }

    @Scenario
    static void vipChannel(Fixture f) throws Exception {
        f.createTopic(2);
        DefaultMQProducer producer = new DefaultMQProducer("producer-" + f.topic);
        producer.setVipChannelEnabled(true);
        List<String> texts = numbered("vip", 8);
        f.send(f.start(producer), 2, texts);
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.setVipChannelEnabled(true);
            consumer.registerMessageListener(inbox.concurrently());
        });
        inbox.awaitExactly(texts);
        awaitEqual(8L, () -> Cluster.committed(f.group, f.topic, 2), "the committed offsets");
    }

    @Scenario
    @SuppressWarnings("deprecation") // 5.x deprecates the only namespace setter that 4.9 has.
    static void namespace(Fixture f) throws Exception {
        Cluster.createTopic("tenant%" + f.topic, 1, Cluster.READ_WRITE);
        DefaultMQProducer producer = new DefaultMQProducer("producer-" + f.topic);
        producer.setNamespace("tenant");
        f.start(producer).send(message(f.topic, "inside"));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer tenant = new DefaultMQPushConsumer(f.group);
        tenant.setNamespace("tenant");
        f.start(tenant, consumer -> consumer.registerMessageListener(inbox.concurrently()));
        equal(f.topic, inbox.awaitFirst("inside").message().getTopic(), "the topic that the consumer sees");
        equal(List.of("inside"), bodies(Cluster.read("tenant%" + f.topic, 0)), "the namespaced queue");
    }
}
