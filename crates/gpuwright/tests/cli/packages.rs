//! What a release is installed from.

use super::*;

#[test]
#[ignore = "needs dpkg-deb, which `cargo xtask test` looks for"]
fn with_tools_the_tarball_and_the_debian_package_each_bring_a_working_program_and_its_unit() {
    let host = Host::new(H100);
    let library = std::env::current_exe().unwrap().with_file_name("libnvidia_ml_sim.so");
    finish(host.bare("strip", "-o program").arg(PROGRAM)).ok();
    finish(host.bare("strip", "-o library").arg(library)).ok();
    let [tarball, package] =
        xtask::package::write_all(&host.path("program"), &host.path("library"), &host.path("dist")).unwrap();
    fs::create_dir_all(host.path("tar/usr/local")).unwrap();
    finish(host.bare("tar", "-C tar/usr/local -xf").arg(tarball)).ok();
    finish(host.bare("dpkg-deb", "--extract").arg(&package).arg("deb")).ok();
    assert!(
        finish(host.bare("dpkg-deb", "--field").arg(&package).arg("Depends"))
            .ok()
            .starts_with("libc6 (>= 2.")
    );

    for (root, prefix, profile) in [("tar", "usr/local", "1g.10gb"), ("deb", "usr", "3g.40gb")] {
        let unit = host.read(&format!("{root}/{prefix}/lib/systemd/system/nvidia-mig-manager.service"));
        let program = unit
            .lines()
            .find_map(|line| line.strip_prefix("ExecStart=/")?.strip_suffix(" mig boot"))
            .unwrap();
        finish(&mut host.bare(host.path(root).join(program), "sim driver-root root --sim-dir sim")).ok();
        let link = host.path(root).join(prefix).join("bin/nvidia-mig-parted");
        host.config(&[on("all", &format!("{profile}: 2"))]);
        finish(&mut host.bare(link, "apply -f config.yaml")).ok();
        assert_eq!(host.layouts(), [format!("2 × {profile}")]);

        let script = "source $0; COMP_WORDS=(gpuwright mig che); COMP_CWORD=2; _gpuwright gpuwright che mig; echo $COMPREPLY";
        let completions = format!("{root}/{prefix}/share/bash-completion/completions/gpuwright");
        assert_eq!(finish(host.bare("bash", "-c").args([script, &completions])).ok(), "checkpoint\n");
    }
}
