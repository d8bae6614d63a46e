package interop;

import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.producer.Producer;

/**
 * An application for the failover measurement, on the SDK's default settings. It has a producer and a push consumer
 * for each of its two arguments, a plain topic and an ordered one. Each consumer group is named as its topic.
 */
final class Observer {
    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    private static final ClientConfiguration CONFIG = ClientConfiguration.newBuilder().setEndpoints(Sdk.ENDPOINT).build();

    private Observer() {}

    public static void main(String[] topics) throws Exception {
        Traffic.endWithTheRunner();
        observe(new Traffic("plain"), topics[0], false);
        observe(new Traffic("ordered"), topics[1], true);
    }

    private static void observe(Traffic traffic, String topic, boolean isOrdered) throws Exception {
        // A JVM's first call can overrun the default timeout.
        Producer producer = Check.await("a producer",
            () -> PROVIDER.newProducerBuilder().setClientConfiguration(CONFIG).setTopics(topic).build(), built -> true);
        traffic.produce((lane, text) -> {
            MessageBuilder message = PROVIDER.newMessageBuilder().setTopic(topic).setBody(text.getBytes(StandardCharsets.UTF_8));
            producer.send((isOrdered ? message.setMessageGroup("lane-" + lane) : message).build());
        }, Observer::cause);
        PROVIDER.newPushConsumerBuilder().setClientConfiguration(CONFIG).setConsumerGroup(topic)
            .setSubscriptionExpressions(Map.of(topic, FilterExpression.SUB_ALL)).setMessageListener(message -> {
                traffic.pushed(Sdk.text(message));
                return ConsumeResult.SUCCESS;
            }).build();
    }

    /** The message of a transport's failure begins with its gRPC status. */
    private static String cause(Exception failure) {
        Throwable cause = failure;
        while (cause.getCause() != null && !cause.getClass().getSimpleName().startsWith("Status")) {
            cause = cause.getCause();
        }
        String kind = cause.getClass().getSimpleName();
        return kind.startsWith("Status") ? cause.getMessage().split(":", 2)[0] : kind;
    }
}
