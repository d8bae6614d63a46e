package interop;

import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Messages.numbered;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** The servers themselves: their state, their config and their upkeep. */
final class Brokers {
    private Brokers() {}

    @Scenario
    @Covers({"brokerStatus", "clusterList"})
    static void brokerFigures(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 10));
        String version = Cluster.APACHE_BROKER ? "V4_9_4" : "V5_2_0";
        tool.prints("brokerStatus -b @BROKER", "^brokerVersionDesc : " + version + "$",
            "^msgPutTotalTodayNow : [1-9]\\d+$",
            "^commitLogMaxOffset : [1-9]\\d{3,}$", "^commitLogDiskRatio : [01]\\.\\d+$", "^bootTimestamp : \\d{13}$");
        tool.prints("clusterList",
            "^@CLUSTER @NAME 0 @BROKER " + version + " \\d+\\.\\d\\d\\(\\d+,\\d+ms\\) \\d+\\.\\d\\d\\(");
        tool.prints("clusterList -m", "^@CLUSTER @NAME \\d+ \\d+ [1-9]\\d+ \\d+$");
    }

    @Scenario
    @Covers({"getBrokerConfig", "updateBrokerConfig", "getNamesrvConfig", "updateNamesrvConfig"})
    static void serverConfig(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        tool.prints("updateBrokerConfig -b @BROKER -k fileReservedTime -v 51", "update broker config success, @BROKER");
        tool.prints("getBrokerConfig -c @CLUSTER", "^fileReservedTime = 51$", "^brokerName = @NAME$");
        tool.prints("updateNamesrvConfig -k orderMessageEnable -v true", "update name server config success");
        tool.prints("getNamesrvConfig", "^orderMessageEnable = true$");
    }

    @Scenario
    static void pathIsNotTunable(Fixture f) throws Exception {
        new Mqadmin(f).fails("updateBrokerConfig -b @BROKER -k storePathRootDir -v " + Mqadmin.HOME,
            "storePathRootDir");
    }

    @Scenario
    @Covers({"updateKvConfig", "deleteKvConfig", "updateOrderConf"})
    static void keyValues(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        String get = "updateOrderConf -m get -t @TOPIC";
        tool.prints("updateKvConfig -s ORDER_TOPIC_CONFIG -k @TOPIC -v a:1", "kv config to namespace success");
        tool.prints(get, "orderConf=\\[a:1\\]");
        tool.prints("updateOrderConf -m put -t @TOPIC -v b:2", "update orderConf success");
        tool.prints(get, "orderConf=\\[b:2\\]");
        tool.prints("deleteKvConfig -s ORDER_TOPIC_CONFIG -k @TOPIC", "kv config from namespace success");
        tool.fails(get, "CODE: 22");
    }

    @Scenario
    @Covers({"wipeWritePerm", "addWritePerm"})
    static void writePermission(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        synchronized (Mqadmin.TURN) {
            // A registration gives the permission back, and any new topic can cause one.
            awaitEqual(true, () -> {
                tool.prints("wipeWritePerm -b @NAME", "wipe write perm of broker\\[@NAME\\] .* OK, [1-9]");
                return tool.prints("topicRoute -t @TOPIC").matches("\"perm\":4");
            }, "a route without the write permission");
            tool.prints("addWritePerm -b @NAME", "add write perm of broker\\[@NAME\\] .* OK, [1-9]");
            tool.prints("topicRoute -t @TOPIC", "\"perm\":6");
        }
    }

    @Scenario
    @Covers({"cleanExpiredCQ", "cleanUnusedTopic", "deleteExpiredCommitLog"})
    static void cleaningSparesLiveMessages(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        f.send(f.producer(), 1, numbered("m", 3));
        f.awaitStored(0, 3);
        tool.prints("cleanExpiredCQ -b @BROKER", "^success$");
        tool.prints("cleanUnusedTopic -c @CLUSTER", "^success$");
        tool.prints("deleteExpiredCommitLog -b @BROKER", "^success$");
        equal(3, f.read(0).size(), "the messages that are left");
    }

    @Scenario
    @Covers({"exportMetadata", "exportConfigs", "exportMetrics"})
    static void exports(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(3);
        Path directory = Mqadmin.HOME.resolve("export");
        for (String what : new String[] {"Metadata", "Configs", "Metrics"}) {
            tool.prints("export" + what + " -c @CLUSTER -f " + directory, "^export .* success");
        }
        exported(directory, "metadata").has(tool.fill("\"topicName\":\"@TOPIC\"")).lacks("TBW102");
        exported(directory, "configs").has("\"flushDiskType\":\"ASYNC_FLUSH\"", tool.fill("\"brokerName\":\"@NAME\""));
        exported(directory, "metrics").has("\"cpuNum\":\"[1-9]", "\"commitLogDiskRatio\":\"[01]\\.",
            "\"topicSize\":[1-9]");
    }

    @Scenario
    @Covers({"sendMsgStatus", "checkMsgSendRT", "clusterRT"})
    static void sendTimes(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(2);
        tool.prints("sendMsgStatus -b @NAME -c 2", "(?s)(sendStatus=SEND_OK.*){2}");
        tool.comesToPrint("checkMsgSendRT -t @TOPIC -a 2 -s 10", "^@NAME 0 true \\d+$", "^@NAME 1 true \\d+$",
            "^Avg RT");
        tool.printsUntilStopped("clusterRT -c @CLUSTER -a 3 -i 1", "^@CLUSTER @NAME \\d+\\.\\d\\d 3 0$");
    }

    private static Mqadmin.Output exported(Path directory, String name) throws IOException {
        return new Mqadmin.Output("export " + name, Files.readString(directory.resolve(name + ".json")));
    }
}
