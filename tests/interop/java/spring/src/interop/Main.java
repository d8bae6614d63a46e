package interop;

import static interop.Check.awaitEqual;
import static interop.Check.equal;

import java.util.List;
import java.util.UUID;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.apache.rocketmq.spring.support.RocketMQHeaders;
import org.springframework.boot.SpringApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;

/** The scenarios of the Spring Boot application. They share one running {@link Shop}. */
public final class Main {
    private static final String TOPIC = "shop-" + UUID.randomUUID();

    private static ApplicationContext shop;

    private Main() {}

    public static void main(String[] names) throws InterruptedException {
        Runner.run(names, Main.class);
    }

    private static synchronized <T> T bean(Class<T> type) throws Exception {
        if (shop == null) {
            Cluster.createTopic(TOPIC, 4, Cluster.READ_WRITE);
            Cluster.createTopic(TOPIC + "-orders", 4, Cluster.READ_WRITE);
            shop = SpringApplication.run(Shop.class, "--shop.topic=" + TOPIC, "--logging.level.root=warn",
                "--rocketmq.name-server=" + Cluster.NAMESRV, "--rocketmq.producer.group=" + TOPIC,
                "--rocketmq.producer.send-message-timeout=" + Check.PATIENCE_MILLIS);
        }
        return shop.getBean(type);
    }

    @Scenario
    static void sendSync(Fixture unused) throws Exception {
        Message<String> plain = MessageBuilder.withPayload("plain")
            .setHeader(RocketMQHeaders.KEYS, "key").setHeader("own", "kept").build();
        SendResult sent = bean(RocketMQTemplate.class).syncSend(TOPIC + ":news", plain);
        MessageExt got = bean(Shop.Events.class).inbox.awaitFirst("plain").message();
        equal(List.of(sent.getMsgId(), "news", "key", "kept"),
            List.of(got.getMsgId(), got.getTags(), got.getKeys(), got.getProperty("own")), "the received message");
    }

    @Scenario
    static void ordered(Fixture unused) throws Exception {
        List<String> customers = List.of("ann", "bob", "cho");
        for (int step = 0; step < 20; step++) {
            for (String customer : customers) {
                Shop.Order order = new Shop.Order();
                order.customer = customer;
                order.step = step;
                bean(RocketMQTemplate.class).syncSendOrderly(TOPIC + "-orders", order, customer);
            }
        }
        List<Shop.Order> received = bean(Shop.Orders.class).received;
        awaitEqual(60, received::size, "the number of orders");
        for (String customer : customers) {
            equal(IntStream.range(0, 20).boxed().toList(),
                received.stream().filter(order -> order.customer.equals(customer)).map(order -> order.step).toList(),
                "the steps of " + customer);
        }
    }

    @Scenario
    static void delayLevels(Fixture unused) throws Exception {
        RocketMQTemplate template = bean(RocketMQTemplate.class);
        long due = System.currentTimeMillis() + 3000;
        template.syncSend(TOPIC, MessageBuilder.withPayload("level 3").build(), Check.PATIENCE_MILLIS, 3);
        bean(Shop.Events.class).inbox.awaitFirst("level 3").requireNotBefore(due);
    }

    @Scenario
    static void timers(Fixture unused) throws Exception {
        RocketMQTemplate template = bean(RocketMQTemplate.class);
        long now = System.currentTimeMillis();
        template.syncSendDelayTimeSeconds(TOPIC, "in seconds", 3);
        template.syncSendDeliverTimeMills(TOPIC, "at an instant", now + 2500);
        Inbox inbox = bean(Shop.Events.class).inbox;
        inbox.awaitFirst("in seconds").requireNotBefore(now + 3000);
        inbox.awaitFirst("at an instant").requireNotBefore(now + 2500);
    }

    @Scenario
    static void transactionVerdicts(Fixture unused) throws Exception {
        pay("refused", RocketMQLocalTransactionState.ROLLBACK);
        pay("paid", RocketMQLocalTransactionState.COMMIT);
        // Make the producer known to the broker now, not at its next heartbeat in half a minute.
        Cluster.instance(bean(RocketMQTemplate.class).getProducer()).sendHeartbeatToAllBrokerWithLock();
        pay("checked", RocketMQLocalTransactionState.UNKNOWN);
        Inbox inbox = bean(Shop.Events.class).inbox;
        inbox.awaitAll(List.of("paid", "checked"));
        equal(List.of(), inbox.of("refused"), "the deliveries of a rolled-back payment");
    }

    private static void pay(String payment, RocketMQLocalTransactionState verdict) throws Exception {
        Message<String> half = MessageBuilder.withPayload(payment).setHeader("payment", payment).build();
        bean(RocketMQTemplate.class).sendMessageInTransaction(TOPIC, half, verdict);
    }
}
