import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.PrintWriter;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.filter.SqlFilter;
import org.apache.rocketmq.filter.expression.EvaluationContext;
import org.apache.rocketmq.filter.expression.Expression;
import org.apache.rocketmq.filter.expression.MQFilterException;

/**
 * Writes Apache's outcome for each generated case, one a line: the outcome, the expression and the
 * properties, the last two in hex.
 */
public final class Oracle {
    private static final int PROPERTY_SETS_PER_EXPRESSION = 8;

    public static void main(String[] args) throws IOException {
        Generator generator = new Generator(Long.parseLong(args[0]));
        try (PrintWriter out = new PrintWriter(args[2], UTF_8)) {
            for (int left = Integer.parseInt(args[1]); left > 0; left--) {
                String text = generator.expression();
                try {
                    Expression compiled = new SqlFilter().compile(text);
                    for (int set = 0; set < PROPERTY_SETS_PER_EXPRESSION; set++) {
                        String properties = generator.properties();
                        out.println(outcome(compiled, properties) + " " + hex(text) + " " + hex(properties));
                    }
                } catch (MQFilterException refusal) {
                    out.println("refused " + hex(text) + " ");
                }
            }
        }
    }

    /** The broker delivers on TRUE alone, and takes an exception for no match. */
    private static String outcome(Expression compiled, String properties) {
        try {
            Object result = compiled.evaluate(new Context(MessageDecoder.string2messageProperties(properties)));
            return result == null ? "null" : result.toString();
        } catch (Exception mismatch) {
            return "failed";
        }
    }

    private static String hex(String text) {
        return HexFormat.of().formatHex(text.getBytes(UTF_8));
    }

    private record Context(Map<String, String> properties) implements EvaluationContext {
        @Override
        public Object get(String name) {
            return properties.get(name);
        }

        @Override
        public Map<String, Object> keyValues() {
            return new HashMap<>(properties);
        }
    }
}
