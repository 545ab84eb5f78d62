//! The driver's libraries, programs, firmware and settings, where each layout has them.

use std::env::consts::ARCH;
use std::io;
use std::path::Path;

use gpuwright_machine::MPS_CONTROL;

use super::elf::empty_library;
use super::{Layout, Root};

/// The libraries that programs link to, each with the number of its SONAME.
const PUBLIC_LIBRARIES: [(&str, u32); 17] = [
    ("libcuda", 1),
    ("libcudadebugger", 1),
    ("libnvcuvid", 1),
    ("libnvidia-allocator", 1),
    ("libnvidia-cfg", 1),
    ("libnvidia-encode", 1),
    ("libnvidia-fbc", 1),
    ("libnvidia-ngx", 1),
    ("libnvidia-nvvm", 4),
    ("libnvidia-opencl", 1),
    ("libnvidia-opticalflow", 1),
    ("libnvidia-ptxjitcompiler", 1),
    ("libnvoptix", 1),
    ("libEGL_nvidia", 0),
    ("libGLESv1_CM_nvidia", 1),
    ("libGLESv2_nvidia", 2),
    ("libGLX_nvidia", 0),
];
/// The public libraries that also have a link which ends in `.so`.
const WITH_LINKER_NAME: [&str; 4] = ["libcuda", "libnvcuvid", "libnvidia-encode", "libnvidia-ml"];
/// The libraries that only the driver loads. Their SONAME has the driver's whole version.
const PRIVATE_LIBRARIES: [&str; 8] = [
    "libnvidia-eglcore",
    "libnvidia-glcore",
    "libnvidia-glsi",
    "libnvidia-glvkspirv",
    "libnvidia-gpucomp",
    "libnvidia-pkcs11-openssl3",
    "libnvidia-rtcore",
    "libnvidia-tls",
];
/// The EGL platform libraries, which have versions of their own.
const EGL_PLATFORMS: [(&str, &str); 5] =
    [("gbm", "1.1.2"), ("wayland", "1.1.20"), ("wayland2", "1.0.1"), ("xcb", "1.0.3"), ("xlib", "1.0.3")];
/// The programs that the simulator has no behaviour for.
const IDLE_PROGRAMS: [&str; 6] = [
    "nvidia-cuda-mps-server",
    "nvidia-debugdump",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-persistenced",
    "nvidia-xconfig",
];
const SETTINGS: [&str; 10] = [
    "etc/OpenCL/vendors/nvidia.icd",
    "usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    "usr/share/egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
    "usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
    "usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json",
    "usr/share/egl/egl_external_platform.d/20_nvidia_xlib.json",
    "usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "usr/share/nvidia/nvoptix.bin",
    "usr/share/vulkan/implicit_layer.d/nvidia_layers.json",
];
const FIRMWARE: [&str; 2] = ["gsp_ga10x.bin", "gsp_tu10x.bin"];
/// Debian's folder for the programs and X modules of the selected driver.
const DEBIAN_PROGRAMS: &str = "usr/lib/nvidia/current";

pub(super) struct UserSpace<'a> {
    pub root: &'a Root<'a>,
    pub layout: Layout,
    pub version: &'a str,
}

impl UserSpace<'_> {
    /// `nvml` is the content of the simulated NVML library.
    pub fn libraries(&self, nvml: &[u8]) -> io::Result<()> {
        let folder = self.layout.library_folder();
        self.public_library("libnvidia-ml", 1, nvml)?;
        for (stem, number) in PUBLIC_LIBRARIES {
            self.public_library(stem, number, &empty_library(&format!("{stem}.so.{number}")))?;
        }
        for stem in PRIVATE_LIBRARIES {
            let name = format!("{stem}.so.{}", self.version);
            self.root.write(&format!("{folder}/{name}"), empty_library(&name))?;
        }
        for (platform, version) in EGL_PLATFORMS {
            let stem = format!("libnvidia-egl-{platform}");
            self.with_soname(&folder, &format!("{stem}.so.{version}"), &format!("{stem}.so.1"))?;
        }
        let legacy_compiler = "libnvidia-nvvm70.so.4";
        self.root.write(&format!("{folder}/{legacy_compiler}"), empty_library(legacy_compiler))?;
        let vdpau = format!("libvdpau_nvidia.so.{}", self.version);
        self.with_soname(&format!("{folder}/vdpau"), &vdpau, "libvdpau_nvidia.so.1")?;
        self.xorg_modules()
    }

    fn with_soname(&self, folder: &str, name: &str, soname: &str) -> io::Result<()> {
        self.root.write(&format!("{folder}/{name}"), empty_library(soname))?;
        self.root.link(&format!("{folder}/{soname}"), Path::new(name))
    }

    fn public_library(&self, stem: &str, number: u32, content: &[u8]) -> io::Result<()> {
        let searched = self.layout.library_folder();
        let folder = match self.layout {
            Layout::Rhel => searched.clone(),
            Layout::Debian => format!("{searched}/nvidia/current"),
        };
        let name = format!("{stem}.so.{}", self.version);
        let soname = format!("{stem}.so.{number}");
        self.root.write(&format!("{folder}/{name}"), content)?;

        let mut links = vec![(soname.clone(), name)];
        if WITH_LINKER_NAME.contains(&stem) {
            links.push((format!("{stem}.so"), soname));
        }
        for (link, target) in links {
            self.root.link(&format!("{folder}/{link}"), Path::new(&target))?;
            if self.layout == Layout::Debian {
                let alternative = format!("{link}-{ARCH}-linux-gnu");
                self.alternative(&format!("{searched}/{link}"), &alternative, &format!("{folder}/{link}"))?;
            }
        }
        Ok(())
    }

    /// Links `path` to `target` as `update-alternatives` does, by two absolute links.
    fn alternative(&self, path: &str, name: &str, target: &str) -> io::Result<()> {
        let alternative = format!("etc/alternatives/nvidia--{name}");
        self.root.link(&alternative, &Path::new("/").join(target))?;
        self.root.link(path, &Path::new("/").join(alternative))
    }

    fn xorg_modules(&self) -> io::Result<()> {
        let glx = format!("libglxserver_nvidia.so.{}", self.version);
        let modules =
            [("drivers", "nvidia_drv.so", "nvidia_drv.so"), ("extensions", &glx, "libglxserver_nvidia.so")];
        for (kind, name, loaded_as) in modules {
            let content = empty_library(name);
            match self.layout {
                Layout::Rhel => self.root.write(&format!("usr/lib64/xorg/modules/{kind}/{name}"), content)?,
                Layout::Debian => {
                    let file = format!("{DEBIAN_PROGRAMS}/{name}");
                    self.root.write(&file, content)?;
                    self.alternative(&format!("usr/lib/xorg/modules/{kind}/{loaded_as}"), loaded_as, &file)?;
                }
            }
        }
        Ok(())
    }

    /// `gpuwright` is the program that simulates them, for the machine in `machine_folder`.
    pub fn programs(&self, gpuwright: &Path, machine_folder: &Path) -> io::Result<()> {
        let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        for (name, command) in [("nvidia-smi", "nvidia-smi"), (MPS_CONTROL, "mps-control")] {
            let script = format!(
                "#!/bin/sh\nexec {} sim {command} --sim-dir {} -- \"$@\"\n",
                quoted(gpuwright),
                quoted(machine_folder)
            );
            self.program(name, &script)?;
        }
        for name in IDLE_PROGRAMS {
            self.program(name, &format!("#!/bin/sh\necho '{name} is not simulated' >&2\nexit 1\n"))?;
        }
        Ok(())
    }

    fn program(&self, name: &str, script: &str) -> io::Result<()> {
        let usual = format!("usr/bin/{name}");
        match (self.layout, name) {
            (Layout::Debian, "nvidia-smi" | "nvidia-debugdump") => {
                let file = format!("{DEBIAN_PROGRAMS}/{name}");
                self.root.write_program(&file, script)?;
                self.alternative(&usual, name, &file)
            }
            (Layout::Debian, "nvidia-cuda-mps-server") => {
                self.root.write_program(&format!("usr/sbin/{name}"), script)
            }
            _ => self.root.write_program(&usual, script),
        }
    }

    pub fn firmware_and_settings(&self) -> io::Result<()> {
        let write = |path: &str| self.root.write(path, format!("A stand-in for /{path}\n"));
        // Both distributions have merged /lib into /usr.
        self.root.link("lib", Path::new("usr/lib"))?;
        for name in FIRMWARE {
            write(&format!("usr/lib/firmware/nvidia/{}/{name}", self.version))?;
        }
        let vulkan = match self.layout {
            Layout::Rhel => format!("usr/share/vulkan/icd.d/nvidia_icd.{ARCH}.json"),
            Layout::Debian => "usr/share/vulkan/icd.d/nvidia_icd.json".to_owned(),
        };
        write(&vulkan)?;
        SETTINGS.into_iter().try_for_each(write)
    }
}
