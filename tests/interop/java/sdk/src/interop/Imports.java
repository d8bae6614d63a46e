package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.bodies;
import static interop.Messages.numbered;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.common.message.MessageRequestMode;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.RequestCode;
import org.apache.rocketmq.remoting.protocol.header.ExtraInfoUtil;
import org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel;

/** A group pops from Apache's broker, which is killed. The SDK goes on from an import of its store. */
final class Imports {
    private static final long HOUR_MILLIS = Sdk.HOUR.toMillis();

    /** What a pop or a change of the invisible time has given, for the messages from {@code start} on. */
    private record Lease(Fixture f, long start, Map<String, String> reply) {
        void ack(long offset) throws Exception {
            about(RequestCode.ACK_MESSAGE, offset).expect(Wire.SUCCESS, "an ack");
        }

        Lease change(long offset, long millis) throws Exception {
            Wire change = about(RequestCode.CHANGE_MESSAGE_INVISIBLETIME, offset).with("invisibleTime", millis);
            return new Lease(f, offset, Wire.succeeded(change.call()).getExtFields());
        }

        private Wire about(int code, long offset) {
            String receipt = ExtraInfoUtil.buildExtraInfo(start, Long.parseLong(reply.get("popTime")),
                Long.parseLong(reply.get("invisibleTime")), Integer.parseInt(reply.get("reviveQid")), f.topic,
                Cluster.BROKER_NAME, 0, offset);
            return request(f, code).with("extraInfo", receipt).with("offset", offset);
        }
    }

    private Imports() {}

    @Scenario
    static void migrateByImportOfPops(Fixture f) throws Exception {
        Sdk sdk = new Sdk(f);
        List<String> texts = numbered("m", 8);
        f.createTopic(1);
        f.send(f.producer(), 1, texts);
        f.awaitStored(0, 8);
        Cluster.api().setMessageRequestMode(Cluster.BROKER, f.topic, f.group, MessageRequestMode.POP, -1,
            Check.PATIENCE_MILLIS);
        RemotingCommand popped = request(f, Wire.POP_MESSAGE).with("maxMsgNums", 6).with("invisibleTime", HOUR_MILLIS)
            .with("pollTime", 0).with("bornTime", System.currentTimeMillis()).with("initMode", 0).call();
        equal(texts.subList(0, 6), bodies(Wire.records(popped)), "the popped messages");

        Lease lease = new Lease(f, 0, popped.getExtFields());
        lease.ack(0);
        lease.change(1, HOUR_MILLIS);
        lease.change(2, 1000);
        lease.ack(3);
        lease.change(4, HOUR_MILLIS).ack(4);
        String retries = "%RETRY%" + f.group + "_" + f.topic;
        awaitEqual(List.of(texts.get(2)), () -> bodies(Cluster.read(retries, 0)), "the retries");
        awaitSaved(f, 6);

        Cluster.order("import");
        sdk.drain(sdk.simple(FilterExpression.SUB_ALL), List.of(1, 2, 5, 6, 7).stream().map(texts::get).toList());
        var assignments = Cluster.api().queryAssignment(Cluster.BROKER, f.topic, f.group,
            Cluster.members(f.group).get(0), "AVG", MessageModel.CLUSTERING, Check.PATIENCE_MILLIS);
        equal(List.of(MessageRequestMode.POP), assignments.stream().map(it -> it.getMode()).toList(), "the mode");
    }

    private static Wire request(Fixture f, int code) {
        return new Wire(code).with("consumerGroup", f.group).with("topic", f.topic).with("queueId", 0);
    }

    /** Apache's broker itself would hand out again whatever lies past its saved offset. */
    private static void awaitSaved(Fixture f, int offset) throws InterruptedException {
        Path file = Path.of(System.getenv("INTEROP_OLD_STORE"), "config", "consumerOffset.json");
        Pattern entry = Pattern.compile("\"" + f.topic + "@" + f.group + "\":\\{\\s*0:" + offset + "\\b");
        for (Path copy : List.of(file, Path.of(file + ".bak"))) {
            await("the offset in " + copy, () -> Files.readString(copy), text -> entry.matcher(text).find());
        }
    }
}
