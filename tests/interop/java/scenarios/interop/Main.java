package interop;

/** The scenarios that run on both client lines. */
public final class Main {
    private Main() {}

    public static void main(String[] names) throws InterruptedException {
        Runner.run(names, Sends.class, Refusals.class, Consumers.class, Pulls.class, Groups.class, Filters.class,
            Retries.class, Resends.class, Delays.class, Transactions.class, Queries.class, Replies.class, Restarts.class,
            Tools.class, Slaves.class, Failovers.class, Imports.class, Drains.class, Denials.class, Retention.class,
            Subscriptions.class, Deliveries.class);
    }
}
