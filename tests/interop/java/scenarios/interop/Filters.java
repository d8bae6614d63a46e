package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.fails;
import static interop.Messages.bodies;
import static interop.Messages.message;

import java.util.List;
import java.util.Objects;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** Tag and SQL92 filters. */
final class Filters {
    private static final String SQL = "TAGS IN ('red', 'blue') AND (n BETWEEN 3 AND 6 OR n > 9) AND vip IS NULL";
    private static final List<String> SQL_MATCHES = List.of("red3", "blue4", "blue10");

    private Filters() {}

    /** Sends red0, blue1, 绿2, red3 and so on up to 11, with the colour as tag; red6 is a VIP. */
    private static void sendColours(Fixture f) throws Exception {
        DefaultMQProducer producer = f.producer();
        producer.send(message(f.topic, "bare"));
        for (int n = 0; n < 12; n++) {
            String tag = List.of("red", "blue", "绿").get(n % 3);
            Message coloured = message(f.topic, tag + n);
            coloured.setTags(tag);
            coloured.putUserProperty("n", Integer.toString(n));
            if (n == 6) {
                coloured.putUserProperty("vip", "true");
            }
            producer.send(coloured);
        }
        f.awaitStored(0, 13);
    }

    private static void expectPushed(Fixture f, MessageSelector selector, List<String> expected) throws Exception {
        f.createTopic(1);
        Inbox inbox = new Inbox();
        f.consumer(consumer -> {
            consumer.subscribe(f.topic, selector);
            consumer.registerMessageListener(inbox.concurrently());
        });
        sendColours(f);
        awaitEqual(13L, () -> Cluster.committed(f.group, f.topic, 1), "the offset, past what was filtered out,");
        inbox.awaitExactly(expected);
    }

    @Scenario
    static void tags(Fixture f) throws Exception {
        List<String> expected = List.of("red0", "绿2", "red3", "绿5", "red6", "绿8", "red9", "绿11");
        expectPushed(f, MessageSelector.byTag("red || 绿"), expected);
        // The client filters tags again, so only a bare pull shows that the broker did.
        RemotingCommand reply = Wire.pull(f.topic, 0, 0).with("subscription", "red || 绿").call();
        equal(expected, bodies(Wire.records(reply)), "what the broker sends");
    }

    @Scenario
    static void sqlPush(Fixture f) throws Exception {
        expectPushed(f, MessageSelector.bySql(SQL), SQL_MATCHES);
    }

    @Scenario
    static void sqlPull(Fixture f) throws Exception {
        f.createTopic(1);
        sendColours(f);
        var consumer = Pulls.puller(f);
        // The client refuses until a heartbeat's reply has told it the broker's version.
        PullResult result = await("the pull to be allowed",
            () -> consumer.pull(f.queue(0), MessageSelector.bySql(SQL), 0, 32), Objects::nonNull);
        equal(SQL_MATCHES, bodies(result.getMsgFoundList()), "bodies");
        equal(13L, result.getNextBeginOffset(), "the next offset");
    }

    @Scenario
    static void sqlSyntaxCheck(Fixture f) throws Exception {
        f.createTopic(1);
        MQClientException refusal = fails(MQClientException.class, () -> f.consumer(consumer -> {
            f.onClose(consumer::shutdown);
            consumer.subscribe(f.topic, MessageSelector.bySql("n >"));
            consumer.registerMessageListener(new Inbox().concurrently());
        }));
        equal(Wire.SUBSCRIPTION_PARSE_FAILED, refusal.getResponseCode(), "the code in " + refusal);
    }

    @Scenario
    static void sqlPullSyntaxError(Fixture f) throws Exception {
        f.createTopic(1);
        sendColours(f);
        Wire.pull(f.topic, 0, 0).with("expressionType", "SQL92").with("subscription", "n >")
            .expect(Wire.SUBSCRIPTION_PARSE_FAILED, "an expression that does not compile");
    }
}
