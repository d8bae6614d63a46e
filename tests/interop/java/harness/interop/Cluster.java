package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** The servers under test, and one client that all scenarios share to prepare and inspect them. */
final class Cluster {
    static final String NAME = System.getenv("INTEROP_CLUSTER_NAME");
    static final String NAMESRV = System.getenv("NAMESRV_ADDR");
    static final String BROKER = System.getenv("INTEROP_BROKER_ADDR");
    static final String BROKER_NAME = System.getenv("INTEROP_BROKER_NAME");
    static final int READ_WRITE = 6;
    /** Both are null unless the broker has access control. */
    static final String ADMIN_KEYS = System.getenv("INTEROP_ADMIN_KEYS");
    static final RPCHook CLIENT_HOOK = hook(System.getenv("INTEROP_CLIENT_KEYS"));
    static final boolean APACHE_BROKER = "apache".equals(System.getenv("INTEROP_BROKER_KIND"));

    private static final int NUDGE_MILLIS = 3000;
    private static final DefaultMQProducer ADMIN = new DefaultMQProducer("admin");

    static {
        try {
            configure(ADMIN, hook(ADMIN_KEYS)).start();
            // A JVM's first connection loads so many classes that it can overrun the client's fixed lock timeout.
            await("a first connection", () -> Wire.pull("TBW102", 0, 0).call(), Objects::nonNull);
        } catch (MQClientException | InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }

    private Cluster() {}

    /** What signs with an access key and a secret key, given with a space between. */
    static RPCHook hook(String keys) {
        if (keys == null) {
            return null;
        }
        String[] pair = keys.split(" ");
        return new AclClientRPCHook(new SessionCredentials(pair[0], pair[1]));
    }

    static <T extends ClientConfig> T configure(T client) {
        return configure(client, CLIENT_HOOK);
    }

    /** Gives a client connections of its own, which sign with the hook, and short intervals. */
    static <T extends ClientConfig> T configure(T client, RPCHook hook) {
        client.setNamesrvAddr(NAMESRV);
        client.setInstanceName(UUID.randomUUID().toString());
        client.setPollNameServerInterval(2000);
        client.setHeartbeatBrokerInterval(2000);
        client.setPersistConsumerOffsetInterval(1000);
        client.setMqClientApiTimeout(Check.PATIENCE_MILLIS);
        if (hook != null) {
            MQClientManager.getInstance().getOrCreateMQClientInstance(client, hook);
        }
        return client;
    }

    static MQClientInstance instance(ClientConfig client) {
        return MQClientManager.getInstance().getOrCreateMQClientInstance(client);
    }

    static MQClientAPIImpl api() {
        return instance(ADMIN).getMQClientAPIImpl();
    }

    static MessageQueue queue(String topic, int id) {
        return new MessageQueue(topic, BROKER_NAME, id);
    }

    static void createTopic(String topic, int queues, int perm) throws Exception {
        api().createTopic(BROKER, "TBW102", new TopicConfig(topic, queues, queues, perm), Check.PATIENCE_MILLIS);
        awaitRoute(topic, queues);
    }

    /**
     * Apache's broker can register two concurrent changes under one data version, and the name server
     * then ignores the second. An auto-created topic makes it register everything again.
     */
    static void awaitRoute(String topic, int queues) throws InterruptedException {
        AtomicLong nudged = new AtomicLong(System.currentTimeMillis());
        awaitEqual(queues, () -> {
            if (APACHE_BROKER && System.currentTimeMillis() - nudged.get() > NUDGE_MILLIS) {
                nudged.set(System.currentTimeMillis());
                Wire.send("nudge-" + UUID.randomUUID(), "nudge").call();
            }
            var route = api().getTopicRouteInfoFromNameServer(topic, Check.PATIENCE_MILLIS);
            return route.getQueueDatas().get(0).getReadQueueNums();
        }, "the queues in the route of " + topic);
    }

    /** Everything in a queue, whose offsets must count up from zero. */
    static List<MessageExt> read(String topic, int queueId) throws Exception {
        List<MessageExt> all = new ArrayList<>();
        while (true) {
            RemotingCommand reply = Wire.pull(topic, queueId, all.size()).call();
            if (reply.getCode() == Wire.PULL_NOT_FOUND) {
                return all;
            }
            for (MessageExt message : Wire.records(reply)) {
                equal((long) all.size(), message.getQueueOffset(), "the next offset in " + topic);
                all.add(message);
            }
        }
    }

    /** The sum of a group's committed offsets. */
    static long committed(String group, String topic, int queues) throws Exception {
        long sum = 0;
        for (int id = 0; id < queues; id++) {
            RemotingCommand reply = new Wire(Wire.QUERY_CONSUMER_OFFSET)
                .with("consumerGroup", group).with("topic", topic).with("queueId", id).call();
            sum += Long.parseLong(Wire.succeeded(reply).getExtFields().get("offset"));
        }
        return sum;
    }

    static List<String> members(String group) throws Exception {
        return api().getConsumerIdListByGroup(BROKER, group, Check.PATIENCE_MILLIS);
    }

    /** Has the runner end the broker with this signal, and returns once it is serving again. */
    static void restartBroker(String signal) throws IOException {
        askRunner("RESTART " + signal);
    }

    /** Returns once the runner has done this step, which the stage's layout knows. */
    static void order(String step) throws IOException {
        askRunner("ORDER " + step);
    }

    private static void askRunner(String request) throws IOException {
        System.out.println("=== " + request);
        equal((int) '\n', System.in.read(), "the runner's answer");
    }
}
