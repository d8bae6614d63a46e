package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.numbered;

import java.time.Duration;
import java.util.List;
import java.util.UUID;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.core.RocketMQClientTemplate;
import org.apache.rocketmq.client.support.RocketMQHeaders;
import org.apache.rocketmq.remoting.protocol.subscription.SubscriptionGroupConfig;
import org.springframework.boot.SpringApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.messaging.support.MessageBuilder;

/** The scenarios of the Spring Boot application on the gRPC SDK. They share one running {@link Shop}. */
public final class Main {
    private static final String TOPIC = "shop-" + UUID.randomUUID().toString().substring(0, 8);

    private static ApplicationContext shop;

    private Main() {}

    public static void main(String[] names) throws InterruptedException {
        Runner.run(names, Main.class);
    }

    private static synchronized <T> T bean(Class<T> type) throws Exception {
        if (shop == null) {
            SubscriptionGroupConfig orders = new SubscriptionGroupConfig();
            orders.setGroupName(TOPIC + "-orders");
            orders.setConsumeMessageOrderly(true);
            Cluster.api().createSubscriptionGroup(Cluster.BROKER, orders, Check.PATIENCE_MILLIS);
            Cluster.createTopic(TOPIC + "-audit", 1, Cluster.READ_WRITE);
            String endpoint = System.getenv("INTEROP_GRPC_ADDR");
            shop = SpringApplication.run(Shop.class, "--shop.topic=" + TOPIC, "--logging.level.root=warn",
                "--rocketmq.producer.endpoints=" + endpoint, "--rocketmq.producer.topic=" + TOPIC,
                "--rocketmq.producer.request-timeout=" + Shop.TIMEOUT_SECONDS,
                "--rocketmq.push-consumer.endpoints=" + endpoint,
                "--rocketmq.simple-consumer.endpoints=" + endpoint,
                "--rocketmq.simple-consumer.topic=" + TOPIC + "-audit",
                "--rocketmq.simple-consumer.consumer-group=" + TOPIC + "-audit",
                "--rocketmq.simple-consumer.tag=wanted",
                "--rocketmq.simple-consumer.request-timeout=" + Shop.TIMEOUT_SECONDS);
        }
        return shop.getBean(type);
    }

    private static RocketMQClientTemplate template() throws Exception {
        return bean(RocketMQClientTemplate.class);
    }

    @Scenario
    static void sendSync(Fixture unused) throws Exception {
        // The starter sends every header as a property too, and the bare name KEYS is reserved.
        var plain = MessageBuilder.withPayload("plain")
            .setHeader(RocketMQHeaders.PREFIX + RocketMQHeaders.KEYS, "key").setHeader("own", "kept");
        var sent = template().syncSendNormalMessage(TOPIC + ":news", plain.build());
        MessageView got = bean(Shop.Events.class).awaitFirst("plain").message();
        equal(List.of(sent.getMessageId(), "news", List.of("key"), "kept"),
            List.of(got.getMessageId(), got.getTag().orElseThrow(), List.copyOf(got.getKeys()),
                got.getProperties().get("own")),
            "the received message");
    }

    @Scenario
    static void retry(Fixture unused) throws Exception {
        template().syncSendNormalMessage(TOPIC, "stubborn");
        Shop.Events events = bean(Shop.Events.class);
        awaitEqual(List.of(1, 2),
            () -> events.of("stubborn").stream().map(it -> it.message().getDeliveryAttempt()).toList(), "the attempts");
    }

    @Scenario
    static void receiveAndAck(Fixture unused) throws Exception {
        RocketMQClientTemplate template = template();
        for (String tag : List.of("unwanted", "wanted")) {
            template.syncSendNormalMessage(TOPIC + "-audit:" + tag, tag);
        }
        List<MessageView> got =
            await("a message", () -> template.receive(32, Duration.ofHours(1)), all -> !all.isEmpty());
        equal(List.of("wanted"), got.stream().map(Shop::text).toList(), "the messages");
        template.ack(got.get(0));
        awaitEqual(2L, () -> Cluster.committed(TOPIC + "-audit", TOPIC + "-audit", 1), "the committed offsets");
    }

    @Scenario
    static void fifo(Fixture unused) throws Exception {
        List<String> customers = List.of("ann", "bob", "cho");
        for (int step = 0; step < 20; step++) {
            for (String customer : customers) {
                template().syncSendFifoMessage(TOPIC + "-orders", numbered(customer, 20).get(step), customer);
            }
        }
        List<Shop.Delivery> received = bean(Shop.Orders.class).deliveries;
        awaitEqual(60, received::size, "the number of orders");
        for (String customer : customers) {
            equal(numbered(customer, 20), received.stream()
                .filter(it -> it.message().getMessageGroup().orElseThrow().equals(customer))
                .map(Shop.Delivery::text).toList(), "the steps of " + customer);
        }
    }

    @Scenario
    static void delay(Fixture unused) throws Exception {
        RocketMQClientTemplate template = template();
        long due = System.currentTimeMillis() + 8000;
        template.syncSendDelayMessage(TOPIC, "later", Duration.ofSeconds(8));
        require(bean(Shop.Events.class).awaitFirst("later").atMillis() >= due, "never early");
    }

    @Scenario
    static void transactions(Fixture unused) throws Exception {
        template().sendMessageInTransaction(TOPIC, "refused").getTransaction().rollback();
        template().sendMessageInTransaction(TOPIC, "paid").getTransaction().commit();
        template().sendMessageInTransaction(TOPIC, "checked");
        Shop.Events events = bean(Shop.Events.class);
        events.awaitFirst("paid");
        events.awaitFirst("checked");
        equal(List.of(), events.of("refused"), "the deliveries of a rolled-back payment");
    }
}
