package interop;

import static interop.Check.await;
import static interop.Check.equal;
import static interop.Messages.body;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.BooleanSupplier;
import java.util.zip.CRC32;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.exception.RemotingException;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/**
 * The clients of the fault test. They work until the input ends, and print a history for the runner to judge.
 * Each line of the input lists the addresses that the group's members have from then on.
 *
 * <p>A line is {@code event VERB SOURCE QUEUE OFFSET NAME CHECKSUM POSITION}, with -1 for what is unknown. A message
 * is {@code sent} before its only attempt and {@code acked} after it. It is {@code pushed} to a consumer, {@code read}
 * from a replica during the faults, and {@code final} in a replica after them. Its name is its kind (plain, delayed,
 * committed or rolled back), its queue and its number there. Names that differ only after a dot were sent together,
 * in that order. The source of an ack is the member that took the message, if that was not chosen by the route.
 */
final class Load implements TransactionListener {
    private static final int SEND_MILLIS = 1000;
    private static final int ROUTE_MILLIS = 250;
    private static final int PADDING_BYTES_MAX = 3000;
    private static final int BURST = 3;

    /** The client picks a half message's queue, so those have a topic of one queue. It counts as the last. */
    private final int halves;
    /** The pause after a plain send. The other pauses are multiples of it. */
    private final int paceMillis;
    private final long[] ackedAt;
    private final Fixture f = new Fixture("load");
    private final String halvesTopic = f.topic + "-halves";
    private final Set<String> owed = ConcurrentHashMap.newKeySet();
    private final Set<String> pushed = ConcurrentHashMap.newKeySet();
    private final List<Thread> workers = new ArrayList<>();
    private DefaultMQPushConsumer consumer;
    private volatile List<String> members = List.of();
    private volatile boolean running = true;

    /** One turn of a worker. */
    private interface Step {
        void take(int turn) throws Exception;
    }

    /** One turn of a worker that has a connection to itself. */
    private interface Visit {
        void pay(Line member, int turn) throws Exception;
    }

    private Load(int queues, int paceMillis) {
        halves = queues;
        this.paceMillis = paceMillis;
        ackedAt = new long[queues];
        Arrays.fill(ackedAt, System.currentTimeMillis());
    }

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        Load load = new Load(Integer.parseInt(arguments[0]), Integer.parseInt(arguments[1]));
        load.start();
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines()
            .forEach(line -> load.follow(List.of(line.split(" "))));
        load.finish();
        Runtime.getRuntime().halt(0);
    }

    private void start() throws Exception {
        Replicas.createTopic(f.topic, halves);
        Replicas.createTopic(halvesTopic, 1);
        // A follower serves only a group that the leader has made.
        await("the readers' group", () -> Replicas.pull(Replicas.master(), f.topic, 0, 0), List::isEmpty);
        consumer = f.consumer(starting -> {
            starting.subscribe(halvesTopic, "*");
            starting.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                for (MessageExt message : messages) {
                    sighting("pushed", "-", message);
                    pushed.add(name(message));
                }
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        });

        DefaultMQProducer producer = start(new DefaultMQProducer("load"));
        for (int id = 0; id < halves; id++) {
            int queue = id;
            work(paceMillis, turn -> sendPlain(producer, queue, turn));
        }
        work(3 * paceMillis, turn -> {
            int queue = turn % halves;
            Message delayed = draft("d" + queue + "-" + turn, queue);
            delayed.setDelayTimeLevel(1 + turn % 2);
            sendHeld(delayed, queue, () -> producer.send(delayed, f.queue(queue)));
        });
        TransactionMQProducer ledger = new TransactionMQProducer("ledger");
        ledger.setTransactionListener(this);
        start(ledger);
        work(3 * paceMillis, turn -> {
            Message half = draft((turn % 3 == 0 ? "r" : "c") + halves + "-" + turn, halves);
            sendHeld(half, halves, () -> ledger.sendMessageInTransaction(half, turn % 2 == 0));
        });
    }

    private void follow(List<String> present) {
        List<String> known = members;
        members = present;
        for (String member : present) {
            if (!known.contains(member)) {
                keepReading(member);
                keepSending(member);
            }
        }
    }

    /** What does not settle in time is printed as it is, and the runner then says what is wrong with it. */
    private void finish() throws Exception {
        running = false;
        for (Thread worker : workers) {
            worker.join();
        }
        long deadline = System.currentTimeMillis() + Check.PATIENCE_MILLIS;
        while (!pushed.containsAll(owed) && System.currentTimeMillis() < deadline) {
            Thread.sleep(100);
        }
        // A held message whose send failed can still turn up, so the consumer must not see more than is read below.
        consumer.shutdown();
        deadline = System.currentTimeMillis() + Check.PATIENCE_MILLIS;
        Map<String, long[]> ends = new HashMap<>();
        boolean isSettled;
        do {
            isSettled = true;
            for (String member : members) {
                isSettled &= readToEnd(member, ends.computeIfAbsent(member, first -> new long[halves + 1]));
            }
            isSettled &= ends.values().stream().map(Arrays::toString).distinct().count() == 1;
            Thread.sleep(isSettled ? 0 : 100);
        } while (!isSettled && System.currentTimeMillis() < deadline);
    }

    /** Every fourth is a batch. */
    private void sendPlain(DefaultMQProducer producer, int queue, int turn) throws Exception {
        List<Message> batch = new ArrayList<>();
        for (int i = 0; i < (turn % 4 == 0 ? 3 : 1); i++) {
            batch.add(draft("p" + queue + "-" + turn + "." + i, queue));
        }
        // A short wait ends a round soon, but an overloaded machine would then never seem to make progress.
        long patience = Math.max(SEND_MILLIS, (System.currentTimeMillis() - ackedAt[queue]) / 2);
        SendResult result = batch.size() == 1
            ? producer.send(batch.get(0), f.queue(queue), patience) : producer.send(batch, f.queue(queue), patience);
        ackedAt[queue] = System.currentTimeMillis();
        equal(SendStatus.SEND_OK, result.getSendStatus(), "the status of a send");
        String[] ids = result.getOffsetMsgId().split(",");
        for (int i = 0; i < batch.size(); i++) {
            owed.add(name(batch.get(i)));
            long position = MessageDecoder.decodeMessageId(ids[i]).getOffset();
            event("acked", "-", queue, result.getQueueOffset() + i, batch.get(i), position);
        }
    }

    private void sendHeld(Message held, int queue, Callable<SendResult> send) throws Exception {
        equal(SendStatus.SEND_OK, send.call().getSendStatus(), "the status of a send");
        if (verdict(held) != LocalTransactionState.ROLLBACK_MESSAGE) {
            owed.add(name(held));
        }
        event("acked", "-", queue, -1, held, -1);
    }

    /** Sends to one member, whatever its role. A burst goes to one queue, and does not wait for answers. */
    private void keepSending(String member) {
        String sender = "w" + workers.size() + "-";
        visit(member, 4 * paceMillis, (line, turn) -> {
            int queue = turn % halves;
            Map<Integer, Message> unanswered = new HashMap<>();
            for (int i = 0; i < BURST; i++) {
                Message message = draft("p" + queue + "-" + sender + turn + "." + i, queue);
                RemotingCommand request = Wire.send(f.topic, body(message)).with("queueId", queue).request;
                unanswered.put(request.getOpaque(), message);
                line.write(request);
            }
            while (!unanswered.isEmpty()) {
                RemotingCommand reply = line.read();
                Message message = unanswered.remove(reply.getOpaque());
                Check.require(message != null, member + " answers each request once: " + reply);
                if (reply.getCode() == Wire.SUCCESS) {
                    owed.add(name(message));
                    long position = MessageDecoder.decodeMessageId(reply.getExtFields().get("msgId")).getOffset();
                    event("acked", member, queue, Long.parseLong(reply.getExtFields().get("queueOffset")), message, position);
                }
            }
        });
    }

    /** Follows one replica, whatever its role, so that anything which it shows too early is seen. */
    private void keepReading(String member) {
        long[] next = new long[halves + 1];
        visit(member, paceMillis / 2, (line, turn) -> readSome("read", member, line, turn % next.length, next));
    }

    /** Says whether the member answered throughout. */
    private boolean readToEnd(String member, long[] next) throws Exception {
        try (Line line = Replicas.connect(member)) {
            for (int queue = 0; queue <= halves;) {
                queue += readSome("final", member, line, queue, next) ? 0 : 1;
            }
            return true;
        } catch (IOException | MQBrokerException fault) {
            return false;
        }
    }

    /** Says whether there were any. */
    private boolean readSome(String verb, String member, Line line, int queue, long[] next) throws Exception {
        List<MessageExt> some = Replicas.pull(line, topic(queue), queue % halves, next[queue]);
        for (MessageExt message : some) {
            equal(next[queue]++, message.getQueueOffset(), "the next offset at " + member);
            sighting(verb, member, message);
        }
        return !some.isEmpty();
    }

    /** Half of the verdicts wait for the broker to ask. */
    @Override
    public LocalTransactionState executeLocalTransaction(Message half, Object decidesAtOnce) {
        return (boolean) decidesAtOnce ? verdict(half) : LocalTransactionState.UNKNOW;
    }

    @Override
    public LocalTransactionState checkLocalTransaction(MessageExt half) {
        return verdict(half);
    }

    private static LocalTransactionState verdict(Message held) {
        boolean isDoomed = name(held).startsWith("r");
        return isDoomed ? LocalTransactionState.ROLLBACK_MESSAGE : LocalTransactionState.COMMIT_MESSAGE;
    }

    private <T extends DefaultMQProducer> T start(T producer) throws MQClientException {
        Cluster.configure(producer).setPollNameServerInterval(ROUTE_MILLIS);
        producer.setSendMsgTimeout(SEND_MILLIS);
        producer.setRetryTimesWhenSendFailed(0);
        producer.start();
        return producer;
    }

    /** Works for as long as the member is one, and connects again after a fault of the connection. */
    private void visit(String member, int pauseMillis, Visit visit) {
        Line[] line = {null};
        work(pauseMillis, () -> members.contains(member), turn -> {
            if (line[0] == null) {
                line[0] = Replicas.connect(member);
            }
            try {
                visit.pay(line[0], turn);
            } catch (IOException broken) {
                line[0].close();
                line[0] = null;
            }
        });
    }

    private void work(int pauseMillis, Step step) {
        work(pauseMillis, () -> true, step);
    }

    private void work(int pauseMillis, BooleanSupplier isWanted, Step step) {
        Thread worker = new Thread(() -> {
            try {
                for (int turn = 0; running && isWanted.getAsBoolean(); turn++) {
                    try {
                        step.take(turn);
                    } catch (IOException | RemotingException | MQBrokerException | MQClientException
                        | IllegalStateException fault) {
                        // The last is how the client reports that it could not ask the name server.
                        Thread.sleep(50);
                    }
                    Thread.sleep(pauseMillis);
                }
            } catch (Exception e) {
                throw new IllegalStateException(e);
            }
        });
        workers.add(worker);
        worker.start();
    }

    private Message draft(String name, int queue) {
        // Most are small, so that a new member of an old group has not too much to copy.
        String padding = ".".repeat((int) (PADDING_BYTES_MAX * Math.pow(ThreadLocalRandom.current().nextDouble(), 5)));
        Message message = Messages.message(topic(queue), name + " " + padding);
        event("sent", "-", queue, -1, message, -1);
        return message;
    }

    private String topic(int queue) {
        return queue == halves ? halvesTopic : f.topic;
    }

    private void sighting(String verb, String source, MessageExt message) {
        int queue = message.getTopic().equals(halvesTopic) ? halves : message.getQueueId();
        event(verb, source, queue, message.getQueueOffset(), message, message.getCommitLogOffset());
    }

    private static String name(Message message) {
        return body(message).split(" ", 2)[0];
    }

    private static void event(String verb, String source, int queue, long offset, Message message, long position) {
        CRC32 checksum = new CRC32();
        checksum.update(message.getBody());
        System.out.print("event " + verb + " " + source + " " + queue + " " + offset + " " + name(message) + " "
            + checksum.getValue() + " " + position + "\n");
    }
}
