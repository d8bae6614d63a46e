package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;

/** A Raft group. The scenarios share it, and so take turns. */
final class Failovers {
    private Failovers() {}

    @Scenario
    static synchronized void raftFollowerServes(Fixture f) throws Exception {
        Replicas.createTopic(f.topic, 1);
        String follower = Replicas.ADDRESSES.get((Replicas.ADDRESSES.indexOf(Replicas.master()) + 1) % 3);
        try (Signpost signpost = new Signpost(follower)) {
            f.namesrv = signpost.address();
            Inbox inbox = new Inbox();
            f.consumer(consumer -> consumer.registerMessageListener(inbox.orderly()));
            Ledger ledger = new Ledger(f);
            equal(follower, Cluster.instance(ledger.producer).findBrokerAddressInPublish(Cluster.BROKER_NAME),
                "the producer's master");
            f.send(ledger.producer, 1, List.of("plain"));
            ledger.send(message(f.topic, "committed"), LocalTransactionState.COMMIT_MESSAGE);
            ledger.answer("checked", LocalTransactionState.COMMIT_MESSAGE);
            ledger.send(message(f.topic, "checked"), LocalTransactionState.UNKNOW);
            inbox.awaitExactly(List.of("plain", "committed", "checked"));
            Wire offset = new Wire(Wire.QUERY_CONSUMER_OFFSET)
                .with("consumerGroup", f.group).with("topic", f.topic).with("queueId", 0);
            awaitEqual("3", () -> Wire.succeeded(offset.call(Replicas.master(), 3000)).getExtFields().get("offset"),
                "the group's offset at the leader");
        }
    }

    /** The leader is killed under clients that keep running. */
    @Scenario
    static synchronized void raftFailover(Fixture f) throws Exception {
        Replicas.createTopic(f.topic, 1);
        DefaultMQProducer producer = f.producer();
        List<String> steps = numbered("step", 40);
        Inbox ordered = new Inbox();
        f.consumer(consumer -> consumer.registerMessageListener(ordered.orderly()));
        for (String step : steps.subList(0, 20)) {
            insist(producer, message(f.topic, step));
        }
        ordered.awaitAll(steps.subList(0, 20));

        try (Fixture held = new Fixture("held")) {
            Replicas.createTopic(held.topic, 1);
            Inbox inbox = held.consume();
            Ledger ledger = new Ledger(held);
            await("a half message",
                () -> ledger.send(message(held.topic, "half"), LocalTransactionState.UNKNOW), sent -> true);
            Message delayed = message(held.topic, "delayed");
            delayed.setDelayTimeLevel(3);
            long due = System.currentTimeMillis() + 3000;
            SendResult timer = insist(producer, delayed);

            String old = Replicas.master();
            Replicas.order("SIGKILL", Replicas.ADDRESSES.indexOf(old));
            for (String step : steps.subList(20, 40)) {
                insist(producer, message(f.topic, step));
            }
            ledger.answer("half", LocalTransactionState.COMMIT_MESSAGE);
            inbox.awaitFirst("delayed").requireNotBefore(due);
            inbox.awaitFirst("half");
            Replicas.order("start", Replicas.ADDRESSES.indexOf(old));

            String lock = """
                {"consumerGroup":"%s","clientId":"rival","mqSet":[{"topic":"%s","brokerName":"%s","queueId":0}]}"""
                .formatted(f.group, f.topic, Cluster.BROKER_NAME);
            byte[] granted = await("an answer about the lock", () -> Wire.succeeded(
                new Wire(Wire.LOCK_BATCH_MQ).carrying(lock).call(Replicas.master(), 3000)).getBody(), body -> true);
            require(!new String(granted, StandardCharsets.UTF_8).contains(f.topic), "the lock stays its owner's");
            insist(producer, message(f.topic, "last"));
            ordered.awaitAll(List.of("last"));
            equal(steps, ordered.texts().stream().distinct().limit(steps.size()).toList(), "the order of delivery");

            // A held message's offset counts those of its kind, and so any repeats of its send.
            List<String> expected = new ArrayList<>(Collections.nCopies((int) timer.getQueueOffset() + 1, "delayed"));
            expected.add("half");
            for (String member : Replicas.ADDRESSES) {
                // Only the master makes the readers' group.
                awaitEqual(expected, () -> {
                    Replicas.pull(Replicas.master(), held.topic, 0, 0);
                    return sorted(bodies(Replicas.read(member, held.topic, 0)));
                }, "the held messages at " + member);
            }
        }
    }

    private static SendResult insist(DefaultMQProducer producer, Message message) throws InterruptedException {
        return await("a leader that takes " + body(message), () -> producer.send(message), sent -> true);
    }
}
