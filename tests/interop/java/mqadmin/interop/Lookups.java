package interop;

import static interop.Check.equal;
import static interop.Messages.message;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;

/** Sending, reading and finding single messages. */
final class Lookups {
    private Lookups() {}

    @Scenario
    @Covers({"sendMessage", "consumeMessage", "printMsg", "printMsgByQueue", "queryMsgByKey", "queryMsgByOffset",
        "queryMsgByUniqueKey", "queryCq"})
    static void findMessages(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(2);
        String id = tool.prints("sendMessage -t @TOPIC -b @NAME -i 1 -p hello -k order-7 -c TagA")
            .find("^broker-a 1 SEND_OK (\\w+)$");
        f.awaitStored(1, 1);
        tool.prints("consumeMessage -t @TOPIC -b @NAME -i 1 -o 0 -c 1", "^Consume ok$",
            "^MSGID: " + id + " .* BODY: hello$");
        tool.prints("printMsg -t @TOPIC", "^MSGID: " + id + " .* BODY: hello$");
        tool.prints("printMsgByQueue -t @TOPIC -a @NAME -i 1 -p true -d true -f true", "BODY: hello$",
            "^Tag: TagA Count: 1$");
        tool.comesToPrint("queryMsgByKey -t @TOPIC -k order-7", "^" + id + " 1 0$");
        String[] described = {"^Topic: @TOPIC$", "^Tags: \\[TagA\\]$", "^Keys: \\[order-7\\]$", "^Queue ID: 1$",
            "^Queue Offset: 0$", "^Store Host: @BROKER$"};
        equal("hello", body(tool.prints("queryMsgByOffset -t @TOPIC -b @NAME -i 1 -o 0", described)), "the body");
        equal("hello", body(tool.prints("queryMsgByUniqueKey -t @TOPIC -i " + id, described)), "the body");
        tool.prints("queryCq -t @TOPIC -q 1 -i 0 -c 5 -b @BROKER", "^max: 1, min: 0$", "tagsCode=" + "TagA".hashCode());
    }

    @Scenario
    @Covers("queryMsgById")
    static void trackAndRedeliver(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        SendResult sent = f.producer().send(message(f.topic, "again"), f.queue(0));
        Inbox inbox = f.consume();
        String query = "queryMsgById -i " + sent.getOffsetMsgId() + (Mqadmin.IS_5 ? " -t @TOPIC" : "");
        equal("again", body(tool.comesToPrint(query, "consumerGroup=@GROUP, trackType=CONSUMED,")), "the body");
        tool.prints(query + " -g @GROUP -d " + Cluster.members(f.group).get(0), "consumeResult=CR_SUCCESS");
        Check.require(inbox.of("again").size() >= 2, "the consumer got the message once more");
    }

    @Scenario
    @Covers("queryMsgTraceById")
    static void trace(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        // The client drops a trace for which it finds no writable queue.
        synchronized (Mqadmin.TURN) {
            DefaultMQProducer producer = f.start(new DefaultMQProducer(f.group, true, null));
            Message traced = message(f.topic, "traced");
            String id = producer.send(traced, f.queue(0)).getMsgId();
            tool.comesToPrint("queryMsgTraceById -i " + id, "^Pub @GROUP .* success$");
        }
    }

    /** The tool leaves it in a file under /tmp. */
    private static String body(Mqadmin.Output output) throws IOException {
        Path file = Path.of(output.find("^Message Body Path: (\\S+)$"));
        String body = Files.readString(file);
        Files.delete(file);
        return body;
    }
}
