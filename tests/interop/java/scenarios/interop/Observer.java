package interop;

import static interop.Messages.body;
import static interop.Messages.message;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.MessageQueueSelector;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;

/**
 * An application for the failover measurement, on the client's default settings. It has a producer and a push consumer
 * for each of its two arguments, a plain topic and an ordered one. Each consumer group is named as its topic.
 */
final class Observer {
    private static final String NAMESRV = System.getenv("NAMESRV_ADDR");
    private static final MessageQueueSelector BY_LANE = (queues, message, lane) -> queues.get((int) lane % queues.size());

    private Observer() {}

    public static void main(String[] topics) throws Exception {
        Traffic.endWithTheRunner();
        Traffic plain = new Traffic("plain");
        Traffic ordered = new Traffic("ordered");
        // The producers go first: a JVM's first connection is too slow for a consumer's lock request.
        DefaultMQProducer anywhere = producer(topics[0]);
        plain.produce((lane, text) -> requireOk(anywhere.send(message(topics[0], text))), Observer::cause);
        DefaultMQProducer selecting = producer(topics[1]);
        ordered.produce((lane, text) -> requireOk(selecting.send(message(topics[1], text), BY_LANE, lane)), Observer::cause);

        DefaultMQPushConsumer concurrent = consumer(topics[0]);
        concurrent.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            messages.forEach(message -> plain.pushed(body(message)));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        concurrent.start();
        DefaultMQPushConsumer orderly = consumer(topics[1]);
        orderly.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            messages.forEach(message -> ordered.pushed(body(message)));
            return ConsumeOrderlyStatus.SUCCESS;
        });
        orderly.start();
    }

    private static DefaultMQProducer producer(String topic) throws MQClientException {
        DefaultMQProducer producer = new DefaultMQProducer("producer-" + topic);
        producer.setNamesrvAddr(NAMESRV);
        producer.start();
        return producer;
    }

    private static DefaultMQPushConsumer consumer(String topic) throws MQClientException {
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(topic);
        consumer.setNamesrvAddr(NAMESRV);
        consumer.subscribe(topic, "*");
        return consumer;
    }

    private static void requireOk(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK) {
            throw new IllegalStateException(result.getSendStatus().name());
        }
    }

    private static String cause(Exception failure) {
        Throwable cause = failure.getCause() == null ? failure : failure.getCause();
        return cause instanceof MQBrokerException refusal
            ? "code " + refusal.getResponseCode() : cause.getClass().getSimpleName();
    }
}
