//! The CDI spec through which DCGM and NVIDIA's other tools get all GPUs. It lists each instance's device nodes.

use std::path::Path;
use std::time::Duration;

use crate::{Roots, in_root, replace_file};

const FILE: &str = "management.nvidia.com-gpu.yaml";
const DEADLINE: Duration = Duration::from_secs(60);

/// Has the toolkit whose hook is at `hook` on the host write it again. Before the toolkit has, there is nothing to do.
pub(crate) async fn refresh(
    host: &Path,
    roots: &Roots,
    hook: &Path,
    cdi_folder: &Path,
) -> Result<(), String> {
    let (spec, program) = (cdi_folder.join(FILE), hook.with_file_name("nvidia-ctk").display().to_string());
    if !spec.exists() {
        return Ok(());
    }
    let mut command = in_root(host, &program);
    command.args(["cdi", "generate", "--mode=management", "--vendor=management.nvidia.com", "--class=gpu"]);
    let [driver, dev] = [roots.driver(), roots.dev()].map(|root| Roots::on_host(host, &root));
    for (flag, path) in
        [("driver-root", driver.as_path()), ("dev-root", &dev), ("nvidia-cdi-hook-path", hook)]
    {
        command.arg(format!("--{flag}={}", path.display()));
    }
    let cause = match tokio::time::timeout(DEADLINE, command.output()).await {
        Ok(Ok(output)) if output.status.success() && !output.stdout.is_empty() => {
            return replace_file(&spec, &output.stdout)
                .map_err(|error| format!("cannot write {}: {error}", spec.display()));
        }
        Ok(Ok(output)) => {
            let said = String::from_utf8_lossy(&output.stderr);
            format!("ended with {}: {}", output.status, said.lines().last().unwrap_or_default())
        }
        Ok(Err(error)) => format!("cannot be run: {error}"),
        Err(_) => format!("did not end within {DEADLINE:?}"),
    };
    Err(format!("{FILE} is out of date, because the host's {program} {cause}"))
}
