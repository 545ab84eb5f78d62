//! The manual's commands, run as they are printed.

use gpuwright_testbed::claims::GATES;
use gpuwright_testbed::manual::Page;

use super::*;

/// The commands under these headings build things and start the cluster, which the test has done.
const SET_UP_HEADINGS: [&str; 1] = ["Start a cluster"];

async fn follow_page(cluster: &Cluster, path: &str) -> Result<()> {
    let page = Page::read(path)?;
    let mut examples =
        page.examples.iter().filter(|it| !SET_UP_HEADINGS.contains(&it.heading.as_str())).peekable();
    assert!(examples.peek().is_some(), "{path} has no commands");
    for example in examples {
        cluster.follow(example).await?;
    }
    Ok(())
}

/// Runs a test on a cluster like that of `cargo xtask cluster`.
fn on_readers_cluster(test: impl AsyncFnOnce(&Cluster) -> Result<()> + Send) -> Result<()> {
    Cluster::with_gated_nodes(Path::new(env!("CARGO_BIN_EXE_gpuwright")), 1, GATES, async |cluster| {
        cluster.load_manual_images(&library()).await?;
        test(cluster).await
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn the_tutorials_commands_print_what_it_shows() -> Result<()> {
    on_readers_cluster(async |cluster| follow_page(cluster, "docs/tutorial.md").await)
}

mod guides {
    use super::*;

    /// The guides' examples are for the tutorial's node.
    fn follow_after_installing(path: &str) -> Result<()> {
        on_readers_cluster(async |cluster| {
            cluster.follow(Page::read("docs/tutorial.md")?.example("Install gpuwright")?).await?;
            follow_page(cluster, path).await
        })
    }

    #[test]
    #[ignore = "needs the test cluster"]
    fn slicing_and_sharing() -> Result<()> {
        follow_after_installing("docs/guides/slicing-and-sharing.md")
    }

    #[test]
    #[ignore = "needs the test cluster"]
    fn running_from_day_to_day() -> Result<()> {
        follow_after_installing("docs/guides/day-to-day.md")
    }

    #[test]
    #[ignore = "needs the test cluster"]
    fn troubleshooting() -> Result<()> {
        follow_after_installing("docs/guides/troubleshooting.md")
    }

    #[test]
    #[ignore = "needs the test cluster"]
    fn asking_for_a_gpu() -> Result<()> {
        on_readers_cluster(async |cluster| {
            cluster.follow(Page::read("docs/tutorial.md")?.example("Install gpuwright")?).await?;
            let gpus = "{select: {index: [0]}, mig: {1g.10gb: 3, 4g.40gb: 1}}, {select: {index: [1]}, dra: true, mig: {3g.40gb: 2}}, {}";
            gpuwright_testbed::claims::follow(cluster, gpus).await?;
            follow_page(cluster, "docs/guides/asking-for-a-gpu.md").await
        })
    }
}
