package interop;

import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.MessageListener;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;

/** Push consumers that are slow, that leave and that vanish. */
final class Leases {
    private static final Duration PUSH_LEASE = Duration.ofSeconds(60);

    /** Keeps each message until it is given a result. */
    private static final class Holder implements MessageListener {
        final List<Integer> attempts = new CopyOnWriteArrayList<>();
        final CompletableFuture<ConsumeResult> result = new CompletableFuture<>();

        @Override
        public ConsumeResult consume(MessageView message) {
            attempts.add(message.getDeliveryAttempt());
            return result.join();
        }

        void awaitFirst() throws InterruptedException {
            awaitEqual(List.of(1), () -> attempts, "the attempts");
        }
    }

    private Leases() {}

    @Scenario
    static void pushLeaseIsRenewed(Fixture f) throws Exception {
        Sdk sdk = new Sdk(f);
        Holder slow = new Holder();
        sdk.push(slow);
        sdk.producer().send(sdk.message("slow").build());
        slow.awaitFirst();
        try (Fixture other = new Fixture("clock")) {
            Sdk clock = new Sdk(other);
            long later = System.currentTimeMillis() + PUSH_LEASE.plusSeconds(2).toMillis();
            clock.producer().send(clock.message("tick").setDeliveryTimestamp(later).build());
            Sdk.receive(clock.simple(FilterExpression.SUB_ALL), 1);
        }
        slow.result.complete(ConsumeResult.SUCCESS);
        sdk.awaitNoLag();
        equal(List.of(1), slow.attempts, "the attempts");
    }

    @Scenario
    static void pushConsumerLeaves(Fixture f) throws Exception {
        Sdk sdk = new Sdk(f);
        Holder leaver = new Holder();
        leaver.result.complete(ConsumeResult.SUCCESS);
        PushConsumer consumer = sdk.push(leaver);
        Producer producer = sdk.producer();
        producer.send(sdk.message("before").build());
        leaver.awaitFirst();
        SimpleConsumer heir = sdk.simple(FilterExpression.SUB_ALL);
        awaitEqual(2, () -> Cluster.members(f.group).size(), "the group's members");
        consumer.close();
        awaitEqual(1, () -> Cluster.members(f.group).size(), "the group's members");
        producer.send(sdk.message("after").build());
        MessageView got = Sdk.receive(heir, 1).get(0);
        equal(List.of("after", 1), List.of(Sdk.text(got), got.getDeliveryAttempt()), "what the other member gets");
    }

    /** The cut parts the client from the broker only if its route named the mapped port. */
    @Scenario
    static void pushConsumerVanishesBehindMappedPort(Fixture f) throws Exception {
        Sdk sdk = new Sdk(f);
        Relay relay = new Relay(Sdk.ENDPOINT);
        Holder lost = new Holder();
        Sdk.at(f, relay.address()).push(lost);
        SimpleConsumer heir = sdk.simple(FilterExpression.SUB_ALL);
        Producer producer = sdk.producer();
        long leaseEnd = System.currentTimeMillis() + PUSH_LEASE.toMillis();
        producer.send(sdk.message("held").build());
        lost.awaitFirst();
        relay.cut();
        equal(2, Sdk.receive(heir, 1).get(0).getDeliveryAttempt(), "the attempt");
        require(System.currentTimeMillis() < leaseEnd, "the message comes again before its lease is over");
    }
}
