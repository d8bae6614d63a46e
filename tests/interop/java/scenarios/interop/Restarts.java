package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Messages.message;

import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.remoting.exception.RemotingException;

/** The broker is stopped, and later killed, under clients that keep running. */
@SuppressWarnings("deprecation") // The plain pull consumer is the simplest way to commit an offset.
final class Restarts {
    private static final int QUEUES = 4;

    private Restarts() {}

    @Scenario
    static void restart(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        Inbox inbox = f.consume();
        DefaultMQProducer producer = f.producer();
        Map<String, String> acknowledged = new ConcurrentHashMap<>();
        AtomicBoolean sending = new AtomicBoolean(true);
        f.onClose(() -> sending.set(false));
        FutureTask<Void> load = new FutureTask<>(() -> {
            for (int n = 0; sending.get(); n++) {
                try {
                    SendResult result = producer.send(message(f.topic, "load-" + n), f.queue(n % QUEUES), 3000);
                    String place = n % QUEUES + "@" + result.getQueueOffset();
                    equal(null, acknowledged.put(place, "load-" + n), "an earlier message acknowledged at " + place);
                } catch (RemotingException | MQBrokerException | MQClientException brokerIsDown) {
                    Thread.sleep(100);
                }
                Thread.sleep(20);
            }
            return null;
        });
        new Thread(load).start();

        try (Fixture pending = new Fixture("pending")) {
            pending.createTopic(1);
            Ledger ledger = new Ledger(pending);
            ledger.send(message(pending.topic, "half"), LocalTransactionState.UNKNOW);
            var idle = Pulls.puller(pending);
            awaitProgress(inbox, acknowledged);
            idle.updateConsumeOffset(f.queue(0), 3);
            idle.getOffsetStore().updateConsumeOffsetToBroker(f.queue(0), 3, false);
            idle.shutdown();
            DefaultMQProducer scheduler = pending.producer();
            long firstDue = sendDelayed(scheduler, pending.topic, "across the stop");

            Cluster.restartBroker("SIGTERM");
            awaitProgress(inbox, acknowledged);
            equal(3L, Cluster.committed(pending.group, f.topic, 1), "an offset committed just before the stop");
            // Also has Apache's broker make its queue files now: it cannot load one that a kill left empty.
            pending.awaitStored(0, 1);
            long secondDue = sendDelayed(scheduler, pending.topic, "across the kill");

            Cluster.restartBroker("SIGKILL");
            awaitProgress(inbox, acknowledged);
            ledger.answer("half", LocalTransactionState.COMMIT_MESSAGE);
            Inbox late = pending.consume();
            late.awaitFirst("half");
            late.awaitFirst("across the stop").requireNotBefore(firstDue);
            late.awaitFirst("across the kill").requireNotBefore(secondDue);
        }

        sending.set(false);
        load.get();
        inbox.awaitAll(acknowledged.values());
        Map<String, String> stored = Sends.places(f, QUEUES);
        acknowledged.forEach((place, text) -> equal(text, stored.get(place), "the message acknowledged at " + place));
        equal(stored.size(), Set.copyOf(stored.values()).size(), "the number of distinct stored messages");
    }

    /** Returns when the message is due. */
    private static long sendDelayed(DefaultMQProducer producer, String topic, String text) throws Exception {
        Message delayed = message(topic, text);
        delayed.setDelayTimeLevel(6);
        long due = System.currentTimeMillis() + 6000;
        producer.send(delayed, Cluster.queue(topic, 0));
        return due;
    }

    private static void awaitProgress(Inbox inbox, Map<String, String> acknowledged) throws InterruptedException {
        int goal = acknowledged.size() + 40;
        await(goal + " acknowledged sends", acknowledged::size, count -> count >= goal);
        inbox.awaitAll(List.copyOf(acknowledged.values()));
    }
}
