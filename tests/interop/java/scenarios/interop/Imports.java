package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;

/** Apache's broker is killed under running clients, and Corestage starts at its address on an import of its store. */
@SuppressWarnings("deprecation") // The 4.x client marks its query by key so.
final class Imports {
    private static final int QUEUES = 4;
    private static final int LONG_LEVEL = 6;
    private static final int LONG_MILLIS = 10_000;
    private static final String LARGE = "compressed ".repeat(1000);

    private Imports() {}

    @Scenario
    static void migrateByImport(Fixture f) throws Exception {
        f.createTopic(QUEUES);
        CompletableFuture<Void> imported = new CompletableFuture<>();
        f.onClose(() -> imported.complete(null));
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.setMaxReconsumeTimes(2);
            consumer.registerMessageListener(fussy(inbox, imported));
        });
        Inbox filtered = new Inbox();
        f.start(new DefaultMQPushConsumer("filter-" + f.topic), consumer -> {
            consumer.subscribe(f.topic, MessageSelector.bySql("own = 'kept'"));
            consumer.registerMessageListener(filtered.concurrently());
        });
        DefaultMQProducer producer = f.producer();
        Ledger ledger = new Ledger(f);

        List<String> once = sendEveryKind(f, producer, ledger);
        f.send(producer, 1, List.of("poison", "held"));
        inbox.awaitAll(once);
        inbox.awaitFirst("held");
        filtered.awaitFirst("labelled");
        String deadLetters = "%DLQ%" + f.group;
        await("a dead letter", () -> Cluster.read(deadLetters, 0), all -> all.size() == 1);
        ledger.awaitChecks("open", 2);
        String idle = "idle-" + f.topic;
        commitAndAwaitSaved(f, idle);

        // What follows is pending at the kill, or has fired since the broker last saved its progress.
        boolean hasTimers = Files.exists(Path.of(System.getenv("INTEROP_OLD_STORE"), "timerwheel"));
        List<String> fired = hasTimers ? List.of("fired", "timer fired") : List.of("fired");
        producer.send(delayed(f, "fired", 1));
        if (hasTimers) {
            producer.send(timer(f, "timer fired", 1000));
        }
        inbox.awaitAll(fired);
        List<List<String>> before = describe(f);
        long due = System.currentTimeMillis() + LONG_MILLIS;
        List<String> pending = hasTimers ? List.of("pending", "timer pending") : List.of("pending");
        producer.send(delayed(f, "pending", LONG_LEVEL));
        if (hasTimers) {
            producer.send(timer(f, "timer pending", LONG_MILLIS));
        }
        f.send(producer, 1, List.of("retried"));
        await("the retry to be scheduled", Imports::scheduled, count -> count == 2);
        MessageExt oldHalf = ledger.checks.awaitFirst("open").message();

        Cluster.order("import");
        imported.complete(null);

        String counts = Files.readString(Path.of(System.getenv("INTEROP_IMPORT_COUNTS")));
        require(counts.contains("\"pendingDelays\":" + (pending.size() + 1) + ","), "the pending delays: " + counts);
        require(counts.contains("\"openTransactions\":1,"), "one open transaction: " + counts);
        List<List<String>> after = await("the new broker", () -> describe(f), all -> true);
        for (int id = 0; id < QUEUES; id++) {
            equal(before.get(id), after.get(id).subList(0, before.get(id).size()), "queue " + id);
        }
        equal(3L, Cluster.committed(idle, f.topic, 1), "the idle group's offset");
        equal(List.of("poison"), bodies(Cluster.read(deadLetters, 0)), "the dead letters");
        new Wire(Wire.END_TRANSACTION).with("commitOrRollback", 12)
            .with("producerGroup", ledger.producer.getProducerGroup())
            .with("tranStateTableOffset", oldHalf.getQueueOffset())
            .with("commitLogOffset", oldHalf.getCommitLogOffset())
            .expect(Wire.SYSTEM_ERROR, "a verdict with the old broker's offsets");

        ledger.answer("open", LocalTransactionState.COMMIT_MESSAGE);
        List<String> later = numbered("after", 20);
        f.send(producer, QUEUES, later);
        producer.send(labelled(f, "labelled after"));
        filtered.awaitFirst("labelled after");
        for (String text : pending) {
            inbox.awaitFirst(text).requireNotBefore(due);
        }
        for (String text : List.of("retried", "held")) {
            await("the retry of " + text, () -> inbox.of(text),
                all -> all.stream().anyMatch(it -> it.reconsumeTimes() > 0));
        }
        List<String> all = new ArrayList<>(List.of("poison", "held", "retried", "open", "labelled after"));
        List.of(once, fired, pending, later).forEach(all::addAll);
        inbox.awaitAll(all);
        List<String> stored = new ArrayList<>();
        for (int id = 0; id < QUEUES; id++) {
            stored.addAll(bodies(f.read(id)));
        }
        equal(sorted(all), sorted(stored), "the stored messages");
        equal(List.of("poison"), bodies(Cluster.read(deadLetters, 0)), "the dead letters in the end");
        equal(List.of("labelled"), bodies(producer.queryMessage(f.topic, "k2", 9, 0, Long.MAX_VALUE).getMessageList())
            .stream().filter("labelled"::equals).toList(), "the messages with a key");
    }

    /** Gives the bodies that are delivered. */
    private static List<String> sendEveryKind(Fixture f, DefaultMQProducer producer, Ledger ledger) throws Exception {
        List<String> texts = new ArrayList<>(numbered("plain", 40));
        f.send(producer, QUEUES, texts);
        List<String> batch = numbered("batch", 5);
        producer.send(batch.stream().map(text -> message(f.topic, text)).toList());
        producer.send(labelled(f, "labelled"));
        producer.send(message(f.topic, LARGE));
        producer.sendOneway(message(f.topic, "one way"));
        producer.send(delayed(f, "delayed", 1));
        ledger.send(message(f.topic, "committed"), LocalTransactionState.COMMIT_MESSAGE);
        ledger.send(message(f.topic, "rolled back"), LocalTransactionState.ROLLBACK_MESSAGE);
        ledger.send(message(f.topic, "open"), LocalTransactionState.UNKNOW);
        texts.addAll(batch);
        texts.addAll(List.of("labelled", LARGE, "one way", "delayed", "committed"));
        return texts;
    }

    /** Gives "poison" back always and "retried" once, and gives "held" back only after the import. */
    private static MessageListenerConcurrently fussy(Inbox inbox, CompletableFuture<Void> imported) {
        return (messages, context) -> {
            MessageExt message = messages.get(0);
            inbox.add(message);
            String text = body(message);
            if (text.equals("held")) {
                imported.join();
            }
            context.setDelayLevelWhenNextConsume(text.equals("retried") ? LONG_LEVEL : 1);
            boolean failsOnce = text.equals("retried") || text.equals("held");
            return text.equals("poison") || (failsOnce && message.getReconsumeTimes() == 0)
                ? ConsumeConcurrentlyStatus.RECONSUME_LATER : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    }

    /** Apache's broker saves offsets only from its tenth second on. */
    private static void commitAndAwaitSaved(Fixture f, String group) throws Exception {
        Wire.pull(f.topic, 0, 0).with("consumerGroup", group).call();
        new Wire(Wire.UPDATE_CONSUMER_OFFSET).with("consumerGroup", group).with("topic", f.topic)
            .with("queueId", 0).with("commitOffset", 3).expect(Wire.SUCCESS, "a commit");
        Path file = Path.of(System.getenv("INTEROP_OLD_STORE"), "config", "consumerOffset.json");
        for (Path copy : List.of(file, Path.of(file + ".bak"))) {
            await("the offset in " + copy, () -> Files.readString(copy), text -> text.contains(group));
        }
    }

    /** The pending delay and the retry, once the consumer has given that back. */
    private static int scheduled() throws Exception {
        return Cluster.read("SCHEDULE_TOPIC_XXXX", LONG_LEVEL - 1).size();
    }

    /** For each queue, all that an import keeps of each message. */
    private static List<List<String>> describe(Fixture f) throws Exception {
        List<List<String>> queues = new ArrayList<>();
        for (int id = 0; id < QUEUES; id++) {
            queues.add(f.read(id).stream().map(it -> Arrays.asList(it.getQueueOffset(), body(it), it.getMsgId(),
                it.getFlag(), it.getSysFlag(), it.getBornTimestamp(), it.getBornHost(), it.getStoreTimestamp(),
                it.getStoreHost(), it.getReconsumeTimes(), it.getProperties()).toString()).toList());
        }
        return queues;
    }

    private static Message labelled(Fixture f, String text) {
        Message message = message(f.topic, text);
        message.setTags("paid");
        message.setKeys(List.of("k1", "k2"));
        message.setFlag(7);
        message.putUserProperty("own", "kept");
        return message;
    }

    private static Message delayed(Fixture f, String text, int level) {
        Message message = message(f.topic, text);
        message.setDelayTimeLevel(level);
        return message;
    }

    private static Message timer(Fixture f, String text, long millis) {
        Message message = message(f.topic, text);
        MessageAccessor.putProperty(message, "TIMER_DELAY_MS", Long.toString(millis));
        return message;
    }
}
