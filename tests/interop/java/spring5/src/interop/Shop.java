package interop;

import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.client.annotation.RocketMQMessageListener;
import org.apache.rocketmq.client.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.client.core.RocketMQListener;
import org.apache.rocketmq.client.core.RocketMQTransactionChecker;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.stereotype.Component;

/** An application that uses only the starter's annotations and template. */
@SpringBootApplication
public class Shop {
    /** The default of 3 s does not suit a busy machine. */
    static final int TIMEOUT_SECONDS = 30;

    record Delivery(String text, MessageView message, long atMillis) {}

    static String text(MessageView message) {
        return StandardCharsets.UTF_8.decode(message.getBody()).toString();
    }

    /** Fails the first attempt at the message "stubborn". */
    abstract static class Recorder implements RocketMQListener {
        final List<Delivery> deliveries = new CopyOnWriteArrayList<>();

        @Override
        public ConsumeResult consume(MessageView message) {
            deliveries.add(new Delivery(text(message), message, System.currentTimeMillis()));
            boolean fails = text(message).equals("stubborn") && message.getDeliveryAttempt() == 1;
            return fails ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
        }

        List<Delivery> of(String text) {
            return deliveries.stream().filter(delivery -> delivery.text().equals(text)).toList();
        }

        Delivery awaitFirst(String text) throws InterruptedException {
            return Check.await("the message " + text, () -> of(text), all -> !all.isEmpty()).get(0);
        }
    }

    @Component
    @RocketMQMessageListener(topic = "${shop.topic}", consumerGroup = "${shop.topic}-events", tag = "*",
        requestTimeout = TIMEOUT_SECONDS)
    static class Events extends Recorder {}

    @Component
    @RocketMQMessageListener(topic = "${shop.topic}-orders", consumerGroup = "${shop.topic}-orders", tag = "*",
        requestTimeout = TIMEOUT_SECONDS)
    static class Orders extends Recorder {}

    /** Commits the payment "checked" when it is asked about it. */
    @Component
    @RocketMQTransactionListener
    static class Payments implements RocketMQTransactionChecker {
        @Override
        public TransactionResolution check(MessageView payment) {
            return text(payment).equals("checked") ? TransactionResolution.COMMIT : TransactionResolution.UNKNOWN;
        }
    }
}
