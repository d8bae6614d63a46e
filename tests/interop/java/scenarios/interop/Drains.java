package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.body;
import static interop.Messages.message;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** The migration with no downtime of docs/migrating.md, step by step and under load. */
@SuppressWarnings("deprecation") // Only the consumer's insides tell which queues it has.
final class Drains {
    private static final String SECOND = System.getenv("INTEROP_SECOND_BROKER_ADDR");
    private static final String SECOND_NAME = System.getenv("INTEROP_SECOND_BROKER_NAME");
    private static final int QUEUES = 4;
    private static final int READ_ONLY = 4;

    private Drains() {}

    @Scenario
    static void migrateByDraining(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        // Only what was consumed with success. A body that ends in 7 fails the first time.
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = f.consumer(it -> {
            it.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
            it.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                MessageExt message = messages.get(0);
                context.setDelayLevelWhenNextConsume(1);
                if (body(message).endsWith("7") && message.getReconsumeTimes() == 0) {
                    return ConsumeConcurrentlyStatus.RECONSUME_LATER;
                }
                inbox.add(message);
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        });
        awaitEqual((long) QUEUES, () -> queuesOf(consumer, f.topic), "the consumer's queues");

        // From each acknowledged body to its broker. The producer never retries, and no send may fail.
        Map<String, String> acknowledged = new ConcurrentHashMap<>();
        DefaultMQProducer producer = f.producer();
        AtomicBoolean sending = new AtomicBoolean(true);
        f.onClose(() -> sending.set(false));
        FutureTask<Void> load = new FutureTask<>(() -> {
            for (int n = 0; sending.get(); n++) {
                Message message = message(f.topic, "load-" + n);
                message.setDelayTimeLevel(n % 5 == 0 ? 2 : 0);
                SendResult result = producer.send(message);
                equal(SendStatus.SEND_OK, result.getSendStatus(), "the status of a send");
                acknowledged.put(body(message), result.getMessageQueue().getBrokerName());
                Thread.sleep(10);
            }
            return null;
        });
        new Thread(load).start();
        Ledger ledger = new Ledger(f);
        ledger.send(message(f.topic, "open"), LocalTransactionState.UNKNOW);
        awaitSends(acknowledged, Cluster.BROKER_NAME, load);

        // Consumers take the new queues before producers do.
        Cluster.order("join");
        setTopic(f.topic, READ_ONLY);
        awaitEqual(2L * QUEUES, () -> queuesOf(consumer, f.topic), "the consumer's queues");
        setTopic(f.topic, Cluster.READ_WRITE);
        awaitSends(acknowledged, SECOND_NAME, load);

        Properties readOnly = new Properties();
        readOnly.setProperty("brokerPermission", Integer.toString(READ_ONLY));
        Cluster.api().updateBrokerConfig(Cluster.BROKER, readOnly, Check.PATIENCE_MILLIS);
        await("the producer to leave the old broker", () -> producer.getDefaultMQProducerImpl()
            .getTopicPublishInfoTable().get(f.topic).getMessageQueueList(), queues -> queues.size() == QUEUES);
        awaitSends(acknowledged, SECOND_NAME, load);

        // What the old broker holds back still comes out, and its retries go to the new one.
        ledger.answer("open", LocalTransactionState.COMMIT_MESSAGE);
        inbox.awaitFirst("open");
        inbox.awaitAll(List.copyOf(acknowledged.keySet()));
        await("the old broker to have no lag", () -> stored(f) - Cluster.committed(f.group, f.topic, QUEUES),
            lag -> lag == 0);

        Cluster.order("retire");
        awaitSends(acknowledged, SECOND_NAME, load);
        sending.set(false);
        load.get();
        List<String> all = new ArrayList<>(acknowledged.keySet());
        all.add("open");
        inbox.awaitAll(all);
    }

    private static void setTopic(String topic, int perm) throws Exception {
        TopicConfig config = new TopicConfig(topic, QUEUES, QUEUES, perm);
        Cluster.api().createTopic(SECOND, "TBW102", config, Check.PATIENCE_MILLIS);
    }

    private static long queuesOf(DefaultMQPushConsumer consumer, String topic) {
        var queues = consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet();
        return queues.stream().filter(queue -> queue.getTopic().equals(topic)).count();
    }

    private static long stored(Fixture f) throws Exception {
        long sum = 0;
        for (int id = 0; id < QUEUES; id++) {
            sum += f.read(id).size();
        }
        return sum;
    }

    /** Waits for a hundred more sends to this broker. */
    private static void awaitSends(Map<String, String> acknowledged, String broker, FutureTask<Void> load)
        throws Exception {
        long goal = acknowledged.values().stream().filter(broker::equals).count() + 100;
        await(goal + " sends to " + broker, () -> acknowledged.values().stream().filter(broker::equals).count(),
            count -> count >= goal || load.isDone());
        if (load.isDone()) {
            load.get();
        }
    }
}
