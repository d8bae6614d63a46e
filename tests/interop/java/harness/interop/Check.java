package interop;

import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;
import java.util.function.Predicate;

/** Assertions, and waits that end on a condition. */
final class Check {
    /** How long anything may take. Only a failing scenario waits this long. */
    static final int PATIENCE_MILLIS = 90_000;

    private static final int POLL_MILLIS = 100;

    private Check() {}

    static void require(boolean condition, String what) {
        if (!condition) {
            throw new AssertionError("not true: " + what);
        }
    }

    static <T> void equal(T expected, T actual, String what) {
        if (!Objects.deepEquals(expected, actual)) {
            throw new AssertionError(what + ": expected " + expected + ", got " + actual);
        }
    }

    static <E extends Exception> E fails(Class<E> type, Callable<?> action) throws Exception {
        Object result;
        try {
            result = action.call();
        } catch (Exception e) {
            if (type.isInstance(e)) {
                return type.cast(e);
            }
            throw e;
        }
        throw new AssertionError("expected " + type.getSimpleName() + ", got " + result);
    }

    /** Returns the first value that is good. A probe that throws counts as not yet. */
    static <T> T await(String what, Callable<T> probe, Predicate<T> good) throws InterruptedException {
        long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(PATIENCE_MILLIS);
        while (true) {
            Object last;
            try {
                T value = probe.call();
                if (good.test(value)) {
                    return value;
                }
                last = value;
            } catch (Exception e) {
                last = e;
            }
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what + "; last saw " + last);
            }
            Thread.sleep(POLL_MILLIS);
        }
    }

    static <T> void awaitEqual(T expected, Callable<T> probe, String what) throws InterruptedException {
        await(what + " to be " + expected, probe, expected::equals);
    }
}
