package interop;

import static interop.Check.equal;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/**
 * One request through the client's own remoting layer. It shows what the client's API hides or will
 * not send, and it avoids the header classes, whose package differs between the client lines.
 */
final class Wire {
    static final int QUERY_MESSAGE = 12;
    static final int QUERY_CONSUMER_OFFSET = 14;
    static final int UPDATE_CONSUMER_OFFSET = 15;
    static final int HEART_BEAT = 34;
    static final int END_TRANSACTION = 37;
    static final int NOTIFY_CONSUMER_IDS_CHANGED = 40;
    static final int LOCK_BATCH_MQ = 41;
    static final int UNLOCK_BATCH_MQ = 42;
    static final int UPDATE_AND_CREATE_SUBSCRIPTIONGROUP = 200;
    static final int GET_ALL_SUBSCRIPTIONGROUP_CONFIG = 201;
    static final int RESUME_CHECK_HALF_MESSAGE = 323;
    static final int POP_MESSAGE = 200050;

    static final int SUCCESS = 0;
    static final int SYSTEM_ERROR = 1;
    static final int REQUEST_CODE_NOT_SUPPORTED = 3;
    static final int MESSAGE_ILLEGAL = 13;
    static final int NO_PERMISSION = 16;
    static final int TOPIC_NOT_EXIST = 17;
    static final int PULL_NOT_FOUND = 19;
    static final int SUBSCRIPTION_PARSE_FAILED = 23;

    private static final int SEND_MESSAGE = 10;
    private static final int PULL_MESSAGE = 11;
    private static final int PULL_CARRIES_EXPRESSION = 4;

    final RemotingCommand request;

    Wire(int code) {
        request = RemotingCommand.createRequestCommand(code, null);
    }

    static Wire send(String topic, String text) {
        return new Wire(SEND_MESSAGE).with("producerGroup", "wire").with("topic", topic).with("queueId", 0)
            .with("defaultTopic", "TBW102").with("defaultTopicQueueNums", 1).with("sysFlag", 0).with("flag", 0)
            .with("bornTimestamp", System.currentTimeMillis()).with("properties", "WAIT\u0001true").carrying(text);
    }

    static Wire pull(String topic, int queueId, long offset) {
        return new Wire(PULL_MESSAGE).with("consumerGroup", "wire").with("topic", topic).with("queueId", queueId)
            .with("queueOffset", offset).with("maxMsgNums", 32).with("sysFlag", PULL_CARRIES_EXPRESSION)
            .with("commitOffset", 0).with("suspendTimeoutMillis", 0).with("subVersion", 0)
            .with("subscription", "*").with("expressionType", "TAG");
    }

    static RemotingCommand succeeded(RemotingCommand reply) throws MQBrokerException {
        if (reply.getCode() != SUCCESS) {
            throw new MQBrokerException(reply.getCode(), reply.getRemark());
        }
        return reply;
    }

    static List<MessageExt> records(RemotingCommand reply) throws MQBrokerException {
        return MessageDecoder.decodes(ByteBuffer.wrap(succeeded(reply).getBody()));
    }

    Wire with(String field, Object value) {
        request.addExtField(field, value.toString());
        return this;
    }

    Wire carrying(String text) {
        return carrying(text.getBytes(StandardCharsets.UTF_8));
    }

    Wire carrying(byte[] bytes) {
        request.setBody(bytes);
        return this;
    }

    RemotingCommand call() throws Exception {
        return call(Cluster.BROKER, Check.PATIENCE_MILLIS);
    }

    RemotingCommand call(String broker, int patienceMillis) throws Exception {
        return Cluster.api().getRemotingClient().invokeSync(broker, request, patienceMillis);
    }

    void expect(int code, String what) throws Exception {
        RemotingCommand reply = call();
        equal(code, reply.getCode(), "the answer to " + what + " (" + reply.getRemark() + ")");
    }
}
