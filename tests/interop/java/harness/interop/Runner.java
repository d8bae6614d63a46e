package interop;

import java.io.PrintWriter;
import java.io.StringWriter;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.Locale;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;

/** Runs scenarios side by side and reports them in the format of {@code go test -v}. */
final class Runner {
    /** Scenarios mostly wait; many more at once would only starve each other's timeouts. */
    private static final int SCENARIOS_AT_ONCE = 10;

    private Runner() {}

    /** Runs the named scenarios, or lists them all when there is no name, and exits. */
    static void run(String[] names, Class<?>... holders) throws InterruptedException {
        Map<String, Method> scenarios = new TreeMap<>();
        for (Class<?> holder : holders) {
            for (Method method : holder.getDeclaredMethods()) {
                if (method.isAnnotationPresent(Scenario.class)) {
                    scenarios.put(method.getName(), method);
                }
            }
        }
        if (names.length == 0) {
            scenarios.keySet().forEach(System.out::println);
        }
        ExecutorService pool = Executors.newFixedThreadPool(SCENARIOS_AT_ONCE);
        for (String name : names) {
            pool.execute(() -> report(name, scenarios.get(name)));
        }
        pool.shutdown();
        pool.awaitTermination(1, TimeUnit.HOURS);
        // The clients' threads are not daemons.
        Runtime.getRuntime().halt(0);
    }

    private static void report(String name, Method scenario) {
        long start = System.nanoTime();
        StringWriter failure = new StringWriter();
        try (Fixture fixture = new Fixture(name)) {
            scenario.invoke(null, fixture);
        } catch (InvocationTargetException e) {
            e.getCause().printStackTrace(new PrintWriter(failure));
        } catch (Exception | LinkageError e) {
            e.printStackTrace(new PrintWriter(failure));
        }
        String trace = failure.toString();
        System.out.print(String.format(Locale.ROOT, "=== NAME %s\n%s--- %s: %s (%.2fs)\n",
            name, trace.indent(4), trace.isEmpty() ? "PASS" : "FAIL", name, (System.nanoTime() - start) / 1e9));
    }
}
