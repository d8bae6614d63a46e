import java.util.Locale;
import java.util.Random;
import java.util.function.Supplier;

/**
 * Makes expressions and properties from one seed. Both draw on the same few names and values, so
 * that comparisons often hold. Most expressions are well typed; the rest are ill typed or damaged.
 */
final class Generator {
    private static final String[] NUMERIC_NAMES = {"a", "b", "_n$1"};
    private static final String[] TEXT_NAMES = {"TAGS", "s", "android"};
    private static final String[] SMALL = {"0", "1", "2", "3", "10"};
    private static final String[] LITERALS = {
        "1L", "2l", "0L", "01", "2147483647", "2147483648", "9007199254740993", "9223372036854775807",
        "9223372036854775808", "1.0", "1.5", "2.", ".5", "01.5", "3e0", "15E-1", "1.e+1", "1e", "0.0",
        "4.9e-324", "1e-400", "1e308", "1e309", "9007199254740992.0", "0x2"};
    private static final String[] ODD_NUMBERS = {
        "-1", "+2", "-0", "007", "1.0", "1.5", "-1.5", "-0.0", "2.", ".5", ".", "-", "+-1", "1e1", "1e", "1e999",
        " 2", "2 ", "\t1.5\n", "\u00a02", "2L", "2d", "1.5F", "2fd", "1_0", "NaN", "-NaN", "nan", "NaNd",
        "Infinity", "-Infinity", "inf", "0x2", "0x1p1", "0X1.8P0d", "-0x.8p+1", "0x1p", "0x.p1", "0x1p-1074",
        "0x1p99999999999", "0x10000000000000000001p-75", "２", "-١٠", "²", "𝟐", "2147483647", "2147483648",
        "-2147483648", "-2147483649", "9007199254740993", "9223372036854775807", "-9223372036854775808",
        "9223372036854775808"};
    private static final String[] TEXTS = {"x", "X", "it's", "true", "TRUE", "false", "中文😀", "--", "/*", "1", ""};
    private static final String[] GAPS = {"", "  ", "\t", "\r\n", "\f", "/**/", "/* é*' **/", "-- it's\n", "--\r"};
    private static final String[] DEBRIS = {
        "(", ")", ",", "'", "''", "\"", "=", "!=", "<", ">", "+", "-", "--", "*", "/*", "*/", ".", "é", "\u000b",
        "0", "e", "L", " AND ", " OR ", " NOT ", " IS ", " IN ", " NULL ", " BETWEEN ", " LIKE ", " a "};

    private final Random random;

    Generator(long seed) {
        random = new Random(seed);
    }

    String expression() {
        String text = condition(random.nextInt(4));
        while (chance(20)) {
            int[] points = text.codePoints().toArray();
            int from = random.nextInt(points.length + 1);
            int to = Math.min(points.length, from + random.nextInt(3));
            text = new String(points, 0, from) + (chance(70) ? pick(DEBRIS) : "")
                + new String(points, to, points.length - to);
        }
        return text;
    }

    String properties() {
        StringBuilder properties = new StringBuilder();
        for (String name : NUMERIC_NAMES) {
            addProperty(properties, name, () -> pick(chance(70) ? SMALL : ODD_NUMBERS));
        }
        for (String name : TEXT_NAMES) {
            addProperty(properties, name, () -> pick(TEXTS));
        }
        if (properties.length() > 0 && chance(50)) {
            properties.setLength(properties.length() - 1);
        }
        return properties.toString();
    }

    /** Usually adds the property once, but sometimes twice or not at all. */
    private void addProperty(StringBuilder properties, String name, Supplier<String> value) {
        for (int percent : new int[] {80, 3}) {
            if (chance(percent)) {
                properties.append(name).append('\u0001').append(value.get()).append('\u0002');
            }
        }
    }

    private String condition(int depth) {
        if (depth == 0) {
            return test();
        }
        return switch (random.nextInt(10)) {
            case 0, 1, 2 -> join(condition(depth - 1), keyword("AND"), condition(depth - 1));
            case 3, 4, 5 -> join(condition(depth - 1), keyword("OR"), condition(depth - 1));
            case 6, 7 -> join(keyword("NOT"), "(", condition(depth - 1), ")");
            case 8 -> join("(", condition(depth - 1), ")");
            default -> join("(", condition(depth - 1), ")", pick("=", "<>"), anything());
        };
    }

    private String test() {
        return switch (random.nextInt(12)) {
            case 0, 1, 2 -> join(numeric(), pick("<", "<=", ">", ">="), numeric());
            case 3, 4 -> join(numeric(), pick("=", "<>"), numeric());
            case 5 -> join(pick(TEXT_NAMES), pick("=", "<>"), text());
            case 6, 7 -> join(numeric(), maybeNot(), keyword("BETWEEN"), numeric(), keyword("AND"), numeric());
            case 8 -> join(chance(90) ? pick(TEXT_NAMES) : anything(), maybeNot(), keyword("IN"), "(", list(), ")");
            case 9 -> join(anything(), keyword("IS"), maybeNot(), keyword("NULL"));
            case 10 -> join(anything(), pick("=", "=", "<>", ">"), anything());
            default -> anything();
        };
    }

    private String list() {
        return chance(65) ? join(text(), ",", list()) : text();
    }

    private String numeric() {
        if (chance(12)) {
            return join(pick("-", "-", "+"), numeric());
        }
        return pick(chance(55) ? NUMERIC_NAMES : chance(65) ? SMALL : LITERALS);
    }

    private String anything() {
        return switch (random.nextInt(9)) {
            case 0, 1 -> numeric();
            case 2, 3 -> pick(TEXT_NAMES);
            case 4 -> text();
            case 5, 6 -> keyword(pick("TRUE", "FALSE", "TRUE", "FALSE", "NULL"));
            case 7 -> join(pick("-", "+", keyword("NOT")), anything());
            default -> join("(", test(), ")");
        };
    }

    private String text() {
        return "'" + pick(TEXTS).replace("'", "''") + "'";
    }

    private String maybeNot() {
        return chance(35) ? keyword("NOT") : "";
    }

    private String keyword(String word) {
        return chance(70) ? word : word.toLowerCase(Locale.ROOT);
    }

    private String join(String first, String... rest) {
        StringBuilder joined = new StringBuilder(first);
        for (String part : rest) {
            joined.append(chance(92) ? " " : pick(GAPS)).append(part);
        }
        return joined.toString();
    }

    private String pick(String... choices) {
        return choices[random.nextInt(choices.length)];
    }

    private boolean chance(int percent) {
        return random.nextInt(100) < percent;
    }
}
