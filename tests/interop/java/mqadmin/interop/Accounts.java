package interop;

import static interop.Check.fails;
import static interop.Messages.message;

import java.nio.charset.StandardCharsets;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;

/** The subcommands of ACL 1.0, which the 5.x tool no longer has. They need a broker with access control. */
final class Accounts {
    private Accounts() {}

    @Scenario
    @Covers({"updateAclConfig", "deleteAclConfig", "clusterAclConfigVersion", "updateGlobalWhiteAddr"})
    static void onlyFourAclAccounts(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        f.createTopic(1);
        DefaultMQProducer producer = new DefaultMQProducer("producer-" + f.topic);
        producer.setSendMsgTimeout(Check.PATIENCE_MILLIS);
        Cluster.configure(producer, Cluster.hook("newcomer new:secret#1")).start();
        f.onClose(producer::shutdown);

        tool.prints("updateAclConfig -c @CLUSTER -a newcomer -s new:secret#1 -t @TOPIC=PUB,Other=SUB -w 10.1.2.*",
            "to @BROKER success");
        Check.await("the account", () -> producer.send(message(f.topic, "taken"), f.queue(0)), sent -> true);
        tool.prints("updateGlobalWhiteAddr -b @BROKER -g 10.1.1.*,10.1.3.1-9", "to @BROKER success");
        // The 4.9.8 tool has no getAclConfig, so its request is made by hand.
        String listed = new String(Wire.succeeded(new Wire(54).call()).getBody(), StandardCharsets.UTF_8);
        for (String value : new String[] {"10.1.3.1-9", "10.1.2.*", "******", f.topic + "=PUB"}) {
            Check.require(listed.contains('"' + value + '"'), value + " in " + listed);
        }
        Check.require(!listed.contains("new:secret#1"), "no secret in " + listed);
        tool.prints("clusterAclConfigVersion -c @CLUSTER", "^@CLUSTER @NAME @BROKER \\S+plain_acl.yml 2 ");

        tool.prints("deleteAclConfig -c @CLUSTER -a newcomer", "from @BROKER success");
        fails(MQBrokerException.class, () -> producer.send(message(f.topic, "refused"), f.queue(0)));
        tool.fails("deleteAclConfig -b @BROKER -a newcomer", "CODE: 210");
    }
}
