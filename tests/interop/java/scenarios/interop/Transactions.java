package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.offsetId;

import java.util.List;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** Half messages, verdicts and check-backs. */
final class Transactions {
    private static final LocalTransactionState COMMIT = LocalTransactionState.COMMIT_MESSAGE;
    private static final LocalTransactionState ROLLBACK = LocalTransactionState.ROLLBACK_MESSAGE;
    private static final LocalTransactionState UNKNOWN = LocalTransactionState.UNKNOW;
    private static final int WIRE_COMMIT = 8;
    private static final int WIRE_ROLLBACK = 12;
    private static final int CHECKS_MAX = Integer.parseInt(System.getenv("INTEROP_TRANSACTION_CHECK_MAX"));

    private Transactions() {}

    private static Ledger ledger(Fixture f) throws Exception {
        f.createTopic(1);
        return new Ledger(f);
    }

    @Scenario
    static void transactionVerdicts(Fixture f) throws Exception {
        Ledger ledger = ledger(f);
        Inbox inbox = f.consume();
        ledger.send(message(f.topic, "rolled back"), ROLLBACK);
        ledger.send(message(f.topic, "open"), UNKNOWN);
        Message half = message(f.topic, "committed");
        half.setTags("paid");
        half.putUserProperty("own", "kept");
        SendResult sent = ledger.send(half, COMMIT);

        MessageExt got = inbox.awaitFirst("committed").message();
        equal(List.of(f.topic, sent.getMsgId(), sent.getMsgId(), "paid", "kept"),
            List.of(got.getTopic(), got.getMsgId(), got.getTransactionId(), got.getTags(), got.getProperty("own")),
            "the committed message");
        ledger.awaitChecks("open", 2);
        equal(List.of("committed"), bodies(f.read(0)), "the queue");
    }

    @Scenario
    static void transactionCheckBack(Fixture f) throws Exception {
        Ledger ledger = ledger(f);
        ledger.answer("no", ROLLBACK);
        ledger.send(message(f.topic, "no"), UNKNOWN);
        Message half = message(f.topic, "yes");
        half.putUserProperty("own", "kept");
        SendResult sent = ledger.send(half, UNKNOWN);

        MessageExt asked = ledger.checks.awaitFirst("yes").message();
        equal(List.of(f.topic, sent.getMsgId(), "kept"),
            List.of(asked.getTopic(), asked.getTransactionId(), asked.getProperty("own")), "the checked message");
        ledger.awaitChecks("no", 1);
        equal(List.of(), f.read(0), "the queue before any commit");
        ledger.answer("yes", COMMIT);
        equal(List.of("yes"), bodies(f.awaitStored(0, 1)), "the queue");
    }

    @Scenario
    static void transactionImmunity(Fixture f) throws Exception {
        Ledger ledger = ledger(f);
        ledger.answer("immune", COMMIT);
        Message half = message(f.topic, "immune");
        MessageAccessor.putProperty(half, "CHECK_IMMUNITY_TIME_IN_SECONDS", "5");
        long start = System.currentTimeMillis();
        ledger.send(half, UNKNOWN);
        long waited = ledger.checks.awaitFirst("immune").atMillis() - start;
        require(waited >= 5000, "no check within the immunity time, but one after " + waited + " ms");
        equal(List.of("immune"), bodies(f.awaitStored(0, 1)), "the queue");
    }

    @Scenario
    static void transactionMaximumAndResume(Fixture f) throws Exception {
        Ledger ledger = ledger(f);
        MessageExt parked = awaitGivenUp(ledger.send(message(f.topic, "stuck"), UNKNOWN));
        equal(List.of("stuck", f.topic), List.of(body(parked), parked.getProperty("REAL_TOPIC")), "the parked message");
        awaitEqual(CHECKS_MAX, () -> ledger.checks.of("stuck").size(), "the number of checks");
        equal(List.of(), f.read(0), "the queue before the resume");

        ledger.answer("stuck", COMMIT);
        new Wire(Wire.RESUME_CHECK_HALF_MESSAGE).with("msgId", offsetId(parked)).expect(Wire.SUCCESS, "the resume");
        equal(List.of("stuck"), bodies(f.awaitStored(0, 1)), "the queue");
    }

    private static MessageExt awaitGivenUp(SendResult sent) throws InterruptedException {
        return await("the broker to give up on the transaction", () -> Cluster.read("TRANS_CHECK_MAX_TIME_TOPIC", 0)
            .stream().filter(parked -> parked.getMsgId().equals(sent.getMsgId())).toList(), all -> !all.isEmpty())
            .get(0);
    }

    @Scenario
    static void transactionWaitsForProducer(Fixture f) throws Exception {
        Ledger gone = ledger(f);
        gone.send(message(f.topic, "orphan"), UNKNOWN);
        gone.producer.shutdown();
        // A younger transaction of another group runs out of checks meanwhile.
        try (Fixture clock = new Fixture("clock")) {
            awaitGivenUp(ledger(clock).send(message(clock.topic, "tick"), UNKNOWN));
        }
        new Ledger(f).answer("orphan", COMMIT);
        equal(List.of("orphan"), bodies(f.awaitStored(0, 1)), "the queue");
    }

    @Scenario
    static void transactionFirstVerdictIsFinal(Fixture f) throws Exception {
        Ledger ledger = ledger(f);
        for (int[] verdicts : new int[][] {{WIRE_COMMIT, WIRE_COMMIT, WIRE_ROLLBACK}, {WIRE_ROLLBACK, WIRE_COMMIT}}) {
            String text = verdicts[0] == WIRE_COMMIT ? "committed" : "rolled back";
            // The result of a transactional send leaves out the offset id, and a check carries it.
            ledger.send(message(f.topic, text), UNKNOWN);
            MessageExt half = ledger.checks.awaitFirst(text).message();
            for (int i = 0; i < verdicts.length; i++) {
                RemotingCommand reply = new Wire(Wire.END_TRANSACTION).with("commitOrRollback", verdicts[i])
                    .with("producerGroup", ledger.producer.getProducerGroup()).with("msgId", half.getTransactionId())
                    .with("tranStateTableOffset", half.getQueueOffset())
                    .with("commitLogOffset", half.getCommitLogOffset()).call();
                require(i > 0 || reply.getCode() == Wire.SUCCESS, "the first verdict is accepted: " + reply);
            }
        }
        ledger.send(message(f.topic, "witness"), UNKNOWN);
        ledger.awaitChecks("witness", 1);
        int checked = ledger.checks.of("committed").size() + ledger.checks.of("rolled back").size();
        ledger.awaitChecks("witness", 3);
        equal(List.of("committed"), bodies(f.read(0)), "the queue");
        equal(checked, ledger.checks.of("committed").size() + ledger.checks.of("rolled back").size(),
            "the checks of settled transactions");
    }
}
