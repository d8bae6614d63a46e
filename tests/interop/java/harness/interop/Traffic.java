package interop;

import java.io.IOException;
import java.util.concurrent.CountDownLatch;
import java.util.function.Function;

/**
 * One stream of numbered messages in the failover measurement. It prints
 * {@code event STREAM VERB NUMBER BEGAN ENDED [CAUSE]} for each message that is acked, failed or pushed.
 */
record Traffic(String stream) {
    /** An ordered stream keeps the order of the messages whose numbers are equal modulo this. */
    static final int LANES = 8;

    private static final int PAUSE_MILLIS = 50;

    interface Sender {
        void send(int lane, String body) throws Exception;
    }

    /** Ends the program when its input ends, or when its main thread fails. */
    static void endWithTheRunner() {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            if (thread.getName().equals("main")) {
                Runtime.getRuntime().halt(1);
            }
        });
        new Thread(() -> {
            try {
                System.in.readAllBytes();
            } catch (IOException runnerIsGone) {
                // That ends the input too.
            }
            Runtime.getRuntime().halt(0);
        }).start();
    }

    /** Sends one message after the other for ever, and returns once the first has been acknowledged. */
    void produce(Sender sender, Function<Exception, String> cause) throws InterruptedException {
        CountDownLatch works = new CountDownLatch(1);
        new Thread(() -> {
            for (int number = 0; !Thread.currentThread().isInterrupted(); number++) {
                String body = number + " " + System.currentTimeMillis();
                try {
                    sender.send(number % LANES, body);
                    event("acked", body, "");
                    works.countDown();
                } catch (Exception e) {
                    event("failed", body, cause.apply(e));
                }
                try {
                    Thread.sleep(PAUSE_MILLIS);
                } catch (InterruptedException e) {
                    Thread.currentThread().interrupt();
                }
            }
        }).start();
        works.await();
    }

    void pushed(String body) {
        event("pushed", body, "");
    }

    private void event(String verb, String body, String cause) {
        System.out.print("event " + stream + " " + verb + " " + body + " " + System.currentTimeMillis() + " " + cause + "\n");
    }
}
