package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Messages.message;

import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** One scenario's names and clients. No two scenarios share a topic, a group or a client. */
final class Fixture implements AutoCloseable {
    /** Sets a consumer up before it starts. */
    interface Setup {
        void apply(DefaultMQPushConsumer consumer) throws MQClientException;
    }

    final String topic;
    final String group;
    /** Where the clients that start from now on get their routes. */
    String namesrv = Cluster.NAMESRV;

    private final List<Runnable> cleanups = new ArrayList<>();

    Fixture(String scenario) {
        topic = scenario + "-" + UUID.randomUUID().toString().substring(0, 8);
        group = "group-" + topic;
    }

    void createTopic(int queues) throws Exception {
        Cluster.createTopic(topic, queues, Cluster.READ_WRITE);
    }

    MessageQueue queue(int id) {
        return Cluster.queue(topic, id);
    }

    List<MessageExt> read(int queueId) throws Exception {
        return Cluster.read(topic, queueId);
    }

    /** A queue's content once it has this many messages: Apache's broker indexes them after it replies. */
    List<MessageExt> awaitStored(int queueId, int count) throws InterruptedException {
        List<MessageExt> stored = await(count + " stored messages", () -> read(queueId), all -> all.size() >= count);
        equal(count, stored.size(), "the number of stored messages");
        return stored;
    }

    void onClose(Runnable cleanup) {
        cleanups.add(cleanup);
    }

    DefaultMQProducer producer() throws MQClientException {
        return start(new DefaultMQProducer("producer-" + topic));
    }

    /** The producer never retries, since a retry would hide a refusal. */
    <T extends DefaultMQProducer> T start(T producer) throws MQClientException {
        producer.setSendMsgTimeout(Check.PATIENCE_MILLIS);
        producer.setRetryTimesWhenSendFailed(0);
        producer.setRetryTimesWhenSendAsyncFailed(0);
        Cluster.configure(producer).setNamesrvAddr(namesrv);
        producer.start();
        onClose(producer::shutdown);
        return producer;
    }

    /** Sends the bodies to the first {@code queues} queues in turn. */
    void send(DefaultMQProducer producer, int queues, List<String> texts) throws Exception {
        for (int i = 0; i < texts.size(); i++) {
            SendResult result = producer.send(message(topic, texts.get(i)), queue(i % queues));
            equal(SendStatus.SEND_OK, result.getSendStatus(), "the status of a send");
        }
    }

    /** Starts a concurrent consumer of the whole topic. */
    Inbox consume() throws MQClientException {
        Inbox inbox = new Inbox();
        consumer(consumer -> consumer.registerMessageListener(inbox.concurrently()));
        return inbox;
    }

    DefaultMQPushConsumer consumer(Setup setup) throws MQClientException {
        return start(new DefaultMQPushConsumer(group), setup);
    }

    DefaultMQPushConsumer start(DefaultMQPushConsumer consumer, Setup setup) throws MQClientException {
        Cluster.configure(consumer).setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setNamesrvAddr(namesrv);
        consumer.setConsumeThreadMin(2);
        consumer.setConsumeThreadMax(2);
        consumer.subscribe(topic, "*");
        setup.apply(consumer);
        // An orderly consumer sends dead letters with this producer, and sends them again after a timeout.
        Cluster.instance(consumer).getDefaultMQProducer().setSendMsgTimeout(Check.PATIENCE_MILLIS);
        consumer.start();
        onClose(consumer::shutdown);
        return consumer;
    }

    @Override
    public void close() {
        cleanups.forEach(Runnable::run);
    }
}
