import java.io.IOException;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileContext;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.nativeio.NativeIO;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;
import org.apache.hadoop.yarn.util.FSDownload;

/** Hadoop's own client in one long-lived JVM. Each line of input is `copy FROM TO` or `localize FROM TO`. */
public final class HadoopPeer {
  void main() throws Exception {
    Configuration settings = new Configuration();
    // Without its native library Hadoop starts `chmod` for each file, and that is all that a timing would show.
    IO.println(NativeIO.isAvailable() ? "done" : "no native library");
    for (String line = IO.readln(); line != null; line = IO.readln()) {
      String[] words = line.split(" ");
      Path from = new Path(words[1]);
      Path to = new Path("file://" + words[2]);
      if (words[0].equals("copy")) {
        // The raw local file system, which spares it a checksum file.
        from.getFileSystem(settings).copyToLocalFile(false, from, to, true);
      } else {
        new FSDownload(FileContext.getLocalFSFileContext(), null, settings, to, archive(from, settings)).call();
      }
      IO.println("done");
    }
  }

  private static LocalResource archive(Path path, Configuration settings) throws IOException {
    FileStatus status = path.getFileSystem(settings).getFileStatus(path);
    return LocalResource.newInstance(URL.fromPath(path), LocalResourceType.ARCHIVE, LocalResourceVisibility.PRIVATE,
        status.getLen(), status.getModificationTime());
  }
}
