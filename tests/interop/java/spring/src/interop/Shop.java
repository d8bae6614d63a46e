package interop;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.ConsumeMode;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.messaging.Message;
import org.springframework.stereotype.Component;

/** An application that uses only the starter's annotations and template. */
@SpringBootApplication
public class Shop {
    /** Travels as JSON. */
    public static final class Order {
        public String customer;
        public int step;
    }

    @Component
    @RocketMQMessageListener(topic = "${shop.topic}", consumerGroup = "${shop.topic}-events")
    static class Events implements RocketMQListener<MessageExt> {
        final Inbox inbox = new Inbox();

        @Override
        public void onMessage(MessageExt event) {
            inbox.add(event);
        }
    }

    @Component
    @RocketMQMessageListener(topic = "${shop.topic}-orders", consumerGroup = "${shop.topic}-orders",
        consumeMode = ConsumeMode.ORDERLY)
    static class Orders implements RocketMQListener<Order> {
        final List<Order> received = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(Order order) {
            received.add(order);
        }
    }

    /** Takes the verdict from the sender, and commits the payment "checked" when it is asked about it. */
    @Component
    @RocketMQTransactionListener
    @SuppressWarnings("rawtypes") // The interface takes a raw Message.
    static class Payments implements RocketMQLocalTransactionListener {
        @Override
        public RocketMQLocalTransactionState executeLocalTransaction(Message payment, Object verdict) {
            return (RocketMQLocalTransactionState) verdict;
        }

        @Override
        public RocketMQLocalTransactionState checkLocalTransaction(Message payment) {
            return "checked".equals(payment.getHeaders().get("payment"))
                ? RocketMQLocalTransactionState.COMMIT : RocketMQLocalTransactionState.UNKNOWN;
        }
    }
}
