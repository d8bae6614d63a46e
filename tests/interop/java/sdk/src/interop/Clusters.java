package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.numbered;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.Transaction;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.client.java.impl.producer.SendReceiptImpl;
import org.apache.rocketmq.client.java.route.Endpoints;
import org.apache.rocketmq.common.TopicConfig;

/** The SDK on several brokers, and on brokers that are killed. Those that share a cluster take turns. */
final class Clusters {
    private interface Step {
        void run() throws Exception;
    }

    private Clusters() {}

    @Scenario
    static void grpcTwoMasters(Fixture f) throws Exception {
        for (String broker : listed("INTEROP_REPLICAS")) {
            createTopic(f, broker);
        }
        awaitEqual(2, () -> Cluster.api().getTopicRouteInfoFromNameServer(f.topic, Check.PATIENCE_MILLIS)
            .getQueueDatas().size(), "the brokers in the route");
        List<Sdk> entries = listed("INTEROP_GRPC_ADDRS").stream().map(endpoint -> Sdk.at(f, endpoint)).toList();
        Producer producer = entries.get(0).producer();
        for (String text : numbered("m", 10)) {
            producer.send(entries.get(0).message(text).build());
        }
        for (String broker : listed("INTEROP_REPLICAS")) {
            var reply = Wire.pull(f.topic, 0, 0).call(broker, Check.PATIENCE_MILLIS);
            equal(5, Wire.records(reply).size(), "the messages at " + broker);
        }
        Sdk other = entries.get(1);
        other.drain(other.simple(FilterExpression.SUB_ALL), numbered("m", 10));
    }

    @Scenario
    static void grpcRestart(Fixture f) throws Exception {
        f.createTopic(1);
        keepsItsWord(new Sdk(f), () -> Cluster.restartBroker("SIGKILL"));
    }

    /** In a group with a stable address, a client that has dialled one endpoint is given no other. */
    @Scenario
    static synchronized void grpcFollowerServes(Fixture f) throws Exception {
        createAtLeader(f);
        Sdk sdk = Sdk.at(f, listed("INTEROP_GRPC_ADDRS").get(member("follower")));
        Producer producer = sdk.producer(message -> Sdk.text(message).equals("checked")
            ? TransactionResolution.COMMIT : TransactionResolution.UNKNOWN);
        var receipt = (SendReceiptImpl) producer.send(sdk.message("plain").build());
        equal(new Endpoints(sdk.config().getEndpoints()), receipt.getEndpoints(), "the endpoint that took the message");
        begin(sdk, producer, "committed").commit();
        begin(sdk, producer, "checked");
        sdk.drain(sdk.simple(FilterExpression.SUB_ALL), List.of("plain", "committed", "checked"));
    }

    /**
     * The SDK ends a transaction at the address where it began, so that address moves to the new leader.
     * Other clients have dialled a follower, which passes their calls to the new leader.
     */
    @Scenario
    static synchronized void grpcFailover(Fixture f) throws Exception {
        createAtLeader(f);
        Relay relay = new Relay(listed("INTEROP_GRPC_ADDRS").get(leader()));
        try (Fixture other = new Fixture("followed")) {
            Sdk sdk = Sdk.at(other, listed("INTEROP_GRPC_ADDRS").get((leader() + 1) % 3));
            createAtLeader(other);
            Producer producer = sdk.producer();
            SimpleConsumer consumer = sdk.simple(FilterExpression.SUB_ALL);
            insist("a send", () -> producer.send(sdk.message("before").build()));
            keepsItsWord(Sdk.at(f, relay.address()), () -> {
                Cluster.order("SIGKILL " + leader());
                relay.leadTo(listed("INTEROP_GRPC_ADDRS").get(leader()));
            });
            insist("a send", () -> producer.send(sdk.message("later").build()));
            sdk.drain(consumer, List.of("before", "later"));
        }
    }

    /** Acks, leases, a recall and open transactions, all from before the crash, hold after it. */
    private static void keepsItsWord(Sdk sdk, Step crash) throws Exception {
        // In the end the checker would also commit a message whose rollback was forgotten.
        AtomicBoolean answers = new AtomicBoolean();
        Producer producer = sdk.producer(message -> answers.get() && !Sdk.text(message).equals("committed")
            ? TransactionResolution.COMMIT : TransactionResolution.UNKNOWN);
        SimpleConsumer consumer = sdk.simple(FilterExpression.SUB_ALL);
        for (String text : numbered("m", 20)) {
            producer.send(sdk.message(text).build());
        }
        List<MessageView> got = Sdk.receive(consumer, 20, Sdk.SHORTEST);
        Transaction committed = begin(sdk, producer, "committed");
        Transaction rolledBack = begin(sdk, producer, "rolled back");
        begin(sdk, producer, "orphan");
        long due = System.currentTimeMillis() + 20_000;
        var recalled = producer.send(sdk.message("recalled").setDeliveryTimestamp(due).build());
        producer.send(sdk.message("delayed").setDeliveryTimestamp(due + 100).build());
        producer.recallMessage(sdk.f().topic, recalled.getRecallHandle());
        // Every other one, so that no offset can stand for them.
        List<String> expected = new ArrayList<>(List.of("committed", "delayed", "orphan"));
        for (int i = 0; i < got.size(); i += 2) {
            expected.add(Sdk.text(got.get(i)));
            consumer.ack(got.get(i + 1));
        }

        crash.run();
        insist("a rollback", rolledBack::rollback);
        insist("a commit", committed::commit);
        answers.set(true);
        sdk.drain(consumer, expected);
    }

    private static void createAtLeader(Fixture f) throws InterruptedException {
        insist("a leader that makes the topic", () -> createTopic(f, listed("INTEROP_REPLICAS").get(leader())));
        Cluster.awaitRoute(f.topic, 1);
    }

    private static void createTopic(Fixture f, String broker) throws Exception {
        TopicConfig topic = new TopicConfig(f.topic, 1, 1, Cluster.READ_WRITE);
        Cluster.api().createTopic(broker, "TBW102", topic, Check.PATIENCE_MILLIS);
    }

    private static Transaction begin(Sdk sdk, Producer producer, String text) throws Exception {
        Transaction transaction = producer.beginTransaction();
        producer.send(sdk.message(text).build(), transaction);
        return transaction;
    }

    /** The SDK fails at once while it waits to connect again. */
    private static void insist(String what, Step step) throws InterruptedException {
        await(what, () -> {
            step.run();
            return true;
        }, done -> done);
    }

    private static int leader() throws InterruptedException {
        return member("leader");
    }

    /** The place of a live member with this role. The name server lists only the stable address as the master. */
    private static int member(String role) throws InterruptedException {
        List<String> members = listed("INTEROP_REPLICAS");
        AtomicInteger turns = new AtomicInteger();
        return await("a " + role, () -> {
            int place = turns.getAndIncrement() % members.size();
            var status = Cluster.api().getBrokerRuntimeInfo(members.get(place), Check.PATIENCE_MILLIS).getTable();
            return role.equals(status.get("replicationRole")) ? place : -1;
        }, place -> place >= 0);
    }

    private static List<String> listed(String variable) {
        return List.of(System.getenv(variable).split(","));
    }
}
