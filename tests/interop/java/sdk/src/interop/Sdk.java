package interop;

import static interop.Check.awaitEqual;

import java.io.Closeable;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.MessageListener;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.TransactionChecker;

/** One scenario's gRPC clients. They have the SDK's defaults, TLS among them, but for a timeout that suits a busy machine. */
record Sdk(Fixture f) {
    static final Duration HOUR = Duration.ofHours(1);

    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    private static final ClientConfiguration CONFIG = ClientConfiguration.newBuilder()
        .setEndpoints(System.getenv("INTEROP_GRPC_ADDR")).setRequestTimeout(Duration.ofSeconds(30)).build();

    static String text(MessageView message) {
        return StandardCharsets.UTF_8.decode(message.getBody()).toString();
    }

    static List<MessageView> receive(SimpleConsumer consumer, int count) throws InterruptedException {
        List<MessageView> all = new ArrayList<>();
        awaitEqual(count, () -> {
            all.addAll(consumer.receive(32, HOUR));
            return all.size();
        }, "the number of messages received");
        return all;
    }

    MessageBuilder message(String text) {
        return PROVIDER.newMessageBuilder().setTopic(f.topic).setBody(text.getBytes(StandardCharsets.UTF_8));
    }

    Producer producer() throws Exception {
        return closing(PROVIDER.newProducerBuilder().setClientConfiguration(CONFIG).setTopics(f.topic).build());
    }

    Producer producer(TransactionChecker checker) throws Exception {
        return closing(PROVIDER.newProducerBuilder().setClientConfiguration(CONFIG).setTopics(f.topic)
            .setTransactionChecker(checker).build());
    }

    SimpleConsumer simple(FilterExpression filter) throws Exception {
        return closing(PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(CONFIG).setConsumerGroup(f.group)
            .setAwaitDuration(Duration.ofSeconds(1)).setSubscriptionExpressions(Map.of(f.topic, filter)).build());
    }

    /** It is not closed with the fixture, since that waits for its long polls. */
    PushConsumer push(MessageListener listener) throws Exception {
        return PROVIDER.newPushConsumerBuilder().setClientConfiguration(CONFIG).setConsumerGroup(f.group)
            .setSubscriptionExpressions(Map.of(f.topic, FilterExpression.SUB_ALL)).setMessageListener(listener).build();
    }

    void awaitNoLag() throws InterruptedException {
        awaitEqual(0L, () -> Cluster.api().getConsumeStats(Cluster.BROKER, f.group, Check.PATIENCE_MILLIS)
            .computeTotalDiff(), "the group's lag");
    }

    private <T extends Closeable> T closing(T client) {
        f.onClose(() -> {
            try {
                client.close();
            } catch (IOException e) {
                throw new UncheckedIOException(e);
            }
        });
        return client;
    }
}
