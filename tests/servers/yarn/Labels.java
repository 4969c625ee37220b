import java.util.Locale;

/** A library that {@link Join} gets through {@code -libjars}. */
public final class Labels {
  private Labels() {}

  public static String of(String product) {
    return product.toUpperCase(Locale.ROOT);
  }
}
