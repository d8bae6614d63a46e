package interop;

import static interop.Messages.message;
import static interop.Messages.numbered;

import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.rocketmq.common.message.Message;

/** Making, describing and deleting topics and groups. */
final class Topics {
    private Topics() {}

    @Scenario
    @Covers({"updateTopic", "topicRoute", "topicList", "topicClusterList", "topicStatus", "updateTopicPerm",
        "allocateMQ", "deleteTopic"})
    static void topicLife(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        tool.prints("updateTopic -c @CLUSTER -t @TOPIC -r 2 -w 2", "create topic to @BROKER success");
        Cluster.awaitRoute(f.topic, 2);
        tool.prints("topicRoute -t @TOPIC -l", "^@CLUSTER @NAME \\{0=@BROKER\\} 2 2 6$");
        tool.prints("topicList", "^@TOPIC$", "^TBW102$");
        tool.prints("topicClusterList -t @TOPIC", "^@CLUSTER$");
        f.send(f.producer(), 2, numbered("m", 5));
        tool.comesToPrint("topicStatus -t @TOPIC", "^@NAME 0 0 3 20\\d\\d-", "^@NAME 1 0 2 20\\d\\d-");
        tool.prints("allocateMQ -t @TOPIC -i 127.0.0.1,127.0.0.2",
            "\"127.0.0.1\":\\[\\{[^}]*@TOPIC\"\\}\\]", "\"127.0.0.2\":\\[\\{[^}]*@TOPIC\"\\}\\]");
        synchronized (Mqadmin.TURN) {
            tool.prints("updateTopicPerm -c @CLUSTER -t @TOPIC -p 4", "from 6 to 4 in @BROKER success");
            tool.comesToPrint("topicRoute -t @TOPIC", "\"perm\":4");
        }
        tool.prints("deleteTopic -c @CLUSTER -t @TOPIC", "from cluster \\[@CLUSTER\\] success", "NameServer success");
        tool.fails("topicRoute -t @TOPIC", "CODE: 17");
        tool.fails("updateTopic -b @BROKER -t TBW102", "system topic");
    }

    @Scenario
    @Covers({"updateSubGroup", "getConsumerConfig", "deleteSubGroup"})
    static void groupLife(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        tool.prints("updateSubGroup -c @CLUSTER -g @GROUP -r 7 -q 2", "group to @BROKER success");
        tool.prints("getConsumerConfig -g @GROUP", "groupName ?= @GROUP$", "retryMaxTimes ?= 7$",
            "retryQueueNums ?= 2$");
        tool.prints("deleteSubGroup -b @BROKER -g @GROUP -r true", "\\[@GROUP\\] from broker \\[@BROKER\\] success");
        String groups = new String(Wire.succeeded(new Wire(Wire.GET_ALL_SUBSCRIPTIONGROUP_CONFIG).call()).getBody());
        Check.require(groups.contains("TOOLS_CONSUMER") && !groups.contains(f.group), "the group is gone: " + groups);
    }

    @Scenario
    static void heldMessagesShowInSystemTopics(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        Message delayed = message(f.topic, "later");
        delayed.setDelayTimeLevel(2);
        f.producer().send(delayed, f.queue(0));
        Wire.send(f.topic, "half").with("properties", "TRAN_MSG\u0001true\u0002PGROUP\u0001" + f.group)
            .expect(Wire.SUCCESS, "a half message");
        f.awaitStored(0, 1);
        tool.prints("topicStatus -t SCHEDULE_TOPIC_XXXX", "^@NAME 1 1 1", "^@NAME 5 0 0");
        tool.prints("topicStatus -t RMQ_SYS_TRANS_HALF_TOPIC", "^@NAME 0 0 1");
    }

    @Scenario
    @Covers({"updateTopicList", "updateSubGroupList"})
    static void onlyFiveLists(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        Path topics = Files.writeString(Mqadmin.HOME.resolve("topics.json"),
            tool.fill("[{\"topicName\":\"@TOPIC\",\"readQueueNums\":3,\"writeQueueNums\":3,\"perm\":6}]"));
        tool.prints("updateTopicList -b @BROKER -f " + topics, "@BROKER success");
        Cluster.awaitRoute(f.topic, 3);
        Path groups = Files.writeString(Mqadmin.HOME.resolve("groups.json"),
            tool.fill("[{\"groupName\":\"@GROUP\",\"retryMaxTimes\":5}]"));
        tool.prints("updateSubGroupList -b @BROKER -f " + groups, "@BROKER success");
        tool.prints("getConsumerConfig -g @GROUP", "retryMaxTimes ?= 5$");
    }
}
