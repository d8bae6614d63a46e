package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import io.netty.channel.ChannelHandlerContext;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.netty.NettyClientConfig;
import org.apache.rocketmq.remoting.netty.NettyRemotingClient;
import org.apache.rocketmq.remoting.netty.NettyRequestProcessor;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.RemotingSerializable;

/** Membership, rebalancing and queue locks. */
final class Groups {
    private Groups() {}

    @Scenario
    static void rebalance(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        Inbox survivor = f.consume();
        f.send(producer, 4, numbered("alone", 4));
        survivor.awaitExactly(numbered("alone", 4));

        Set<String> joiner = ConcurrentHashMap.newKeySet();
        Process process = Member.spawn(f, joiner);
        awaitEqual(2, () -> Cluster.members(f.group).size(), "the number of members");
        AtomicInteger rounds = new AtomicInteger();
        awaitEqual(List.of(2L, 2L), () -> {
            List<String> round = numbered("round" + rounds.incrementAndGet(), 4);
            f.send(producer, 4, round);
            await("a member to get each of " + round, survivor::texts,
                got -> round.stream().allMatch(text -> got.contains(text) || joiner.contains(text)));
            return List.of(round.stream().filter(survivor.texts()::contains).count(),
                round.stream().filter(joiner::contains).count());
        }, "the members' shares of the queues");

        process.destroyForcibly().waitFor();
        f.send(producer, 4, numbered("bereft", 4));
        survivor.awaitAll(numbered("bereft", 4));
        equal(1, Cluster.members(f.group).size(), "the number of members");
    }

    /** Clients also rebalance on a timer, which would hide a missing notice. */
    @Scenario
    static void memberNotices(Fixture f) throws Exception {
        List<String> notices = new CopyOnWriteArrayList<>();
        join(f, "watcher", notices);
        awaitEqual(List.of(f.group), () -> notices, "the notices after its own joining");
        NettyRemotingClient other = join(f, "other", new CopyOnWriteArrayList<>());
        awaitEqual(List.of(f.group, f.group), () -> notices, "the notices after another joined");
        equal(List.of("other", "watcher"), sorted(Cluster.members(f.group)), "members");
        other.shutdown();
        awaitEqual(List.of(f.group, f.group, f.group), () -> notices, "the notices after its connection closed");
        equal(List.of("watcher"), Cluster.members(f.group), "members");
    }

    private static NettyRemotingClient join(Fixture f, String clientId, List<String> notices) throws Exception {
        NettyRemotingClient client = new NettyRemotingClient(new NettyClientConfig());
        client.registerProcessor(Wire.NOTIFY_CONSUMER_IDS_CHANGED, new NettyRequestProcessor() {
            @Override
            public RemotingCommand processRequest(ChannelHandlerContext context, RemotingCommand notice) {
                notices.add(notice.getExtFields().get("consumerGroup"));
                return null;
            }

            @Override
            public boolean rejectRequest() {
                return false;
            }
        }, null);
        client.start();
        f.onClose(client::shutdown);
        Wire heartbeat = new Wire(Wire.HEART_BEAT).carrying("""
            {"clientID":"%s","consumerDataSet":[{"groupName":"%s","consumeType":"CONSUME_PASSIVELY",
            "messageModel":"CLUSTERING","consumeFromWhere":"CONSUME_FROM_LAST_OFFSET","subscriptionDataSet":[]}]}
            """.formatted(clientId, f.group));
        Wire.succeeded(client.invokeSync(Cluster.BROKER, heartbeat.request, Check.PATIENCE_MILLIS));
        return client;
    }

    @Scenario
    static void queueLocks(Fixture f) throws Exception {
        f.createTopic(3);
        equal(Set.of(0, 1), lock(f, "a", 0, 1), "free queues");
        equal(Set.of(2), lock(f, "b", 0, 1, 2), "the one queue left");
        equal(Set.of(0, 1), lock(f, "a", 0, 1, 2), "renewed locks");
        locking(Wire.UNLOCK_BATCH_MQ, f, "b", 0);
        equal(Set.of(), lock(f, "b", 0), "a queue that only a stranger unlocked");
        locking(Wire.UNLOCK_BATCH_MQ, f, "a", 0);
        equal(Set.of(0), lock(f, "b", 0, 1), "a queue that its owner unlocked");
    }

    private static Set<Integer> lock(Fixture f, String clientId, int... queueIds) throws Exception {
        byte[] reply = locking(Wire.LOCK_BATCH_MQ, f, clientId, queueIds).getBody();
        return RemotingSerializable.decode(reply, Locked.class).lockOKMQSet.stream()
            .map(MessageQueue::getQueueId).collect(Collectors.toSet());
    }

    private static RemotingCommand locking(int code, Fixture f, String clientId, int... queueIds) throws Exception {
        List<MessageQueue> queues = Arrays.stream(queueIds).mapToObj(f::queue).toList();
        Map<String, Object> request = Map.of("consumerGroup", f.group, "clientId", clientId, "mqSet", queues);
        return Wire.succeeded(new Wire(code).carrying(RemotingSerializable.encode(request)).call());
    }

    /** The reply to a lock request. */
    public static final class Locked {
        public Set<MessageQueue> lockOKMQSet;
    }
}
