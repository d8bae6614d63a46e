package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Messages.body;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** A transactional producer that records check-backs and answers them as it is told. */
final class Ledger implements TransactionListener {
    final Inbox checks = new Inbox();
    final TransactionMQProducer producer;

    private final Map<String, LocalTransactionState> answers = new ConcurrentHashMap<>();

    Ledger(Fixture f) throws Exception {
        producer = new TransactionMQProducer("ledger-" + f.topic);
        producer.setTransactionListener(this);
        f.start(producer);
        // Be there to be asked before the first half message is.
        MQClientInstance instance = Cluster.instance(producer);
        instance.updateTopicRouteInfoFromNameServer(f.topic);
        instance.sendHeartbeatToAllBrokerWithLock();
    }

    SendResult send(Message half, LocalTransactionState verdict) throws MQClientException {
        SendResult result = producer.sendMessageInTransaction(half, verdict);
        equal(SendStatus.SEND_OK, result.getSendStatus(), "the status of a half message");
        return result;
    }

    /** Answers only the next check: Apache's broker delivers once for each commit that it is sent. */
    void answer(String text, LocalTransactionState verdict) {
        answers.put(text, verdict);
    }

    void awaitChecks(String text, int count) throws InterruptedException {
        await(count + " checks of " + text, () -> checks.of(text).size(), seen -> seen >= count);
    }

    @Override
    public LocalTransactionState executeLocalTransaction(Message half, Object verdict) {
        return (LocalTransactionState) verdict;
    }

    @Override
    public LocalTransactionState checkLocalTransaction(MessageExt half) {
        LocalTransactionState verdict = answers.remove(body(half));
        checks.add(half);
        return verdict == null ? LocalTransactionState.UNKNOW : verdict;
    }
}
