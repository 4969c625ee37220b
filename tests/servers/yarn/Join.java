import java.io.IOException;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.conf.Configured;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;
import org.apache.hadoop.util.Tool;
import org.apache.hadoop.util.ToolRunner;

/** A map-side join that knows nothing of sidefs: {@code Join [OPTIONS] PRODUCTS ORDERS OUTPUT}. */
public final class Join extends Configured implements Tool {
  /** Turns "order, product id" into "order, product". */
  public static final class Lookup extends Mapper<LongWritable, Text, Text, Text> {
    private final Map<String, String> products = new HashMap<>();

    @Override
    protected void setup(Context context) throws IOException {
      for (String line : Files.readAllLines(Paths.get("products.tsv"))) {
        String[] fields = line.split("\t");
        products.put(fields[0], Labels.of(fields[1]));
      }
    }

    @Override
    protected void map(LongWritable offset, Text line, Context context) throws IOException, InterruptedException {
      String[] fields = line.toString().split("\t");
      context.write(new Text(fields[0]), new Text(products.get(fields[1])));
    }
  }

  @Override
  public int run(String[] arguments) throws Exception {
    Job job = Job.getInstance(getConf(), "join");
    job.setJarByClass(Join.class);
    job.setMapperClass(Lookup.class);
    job.setNumReduceTasks(0);
    job.addCacheFile(new URI(arguments[0] + "#products.tsv"));
    FileInputFormat.addInputPath(job, new Path(arguments[1]));
    FileOutputFormat.setOutputPath(job, new Path(arguments[2]));
    return job.waitForCompletion(true) ? 0 : 1;
  }

  public static void main(String[] arguments) throws Exception {
    System.exit(ToolRunner.run(new Join(), arguments));
  }
}
