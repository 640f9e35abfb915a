#!/bin/sh
# Unpack Debian's or Ubuntu's arm-none-eabi-gcc into the folder $1. It needs no root, and changes
# nothing else. If it cannot, it says what to install and succeeds, since `sim` needs no compiler.
set -u
folder=$1
give_up() {
    echo "arm-none-eabi-gcc is missing, so the job runs on the port 'sim'. For the emulator or a"
    echo "board, install gcc-arm-none-eabi (Debian, Ubuntu), arm-none-eabi-gcc-cs (Fedora) or"
    echo "arm-none-eabi-gcc (Arch, Homebrew)."
    exit 0
}
command -v apt-get >/dev/null && [ ! -e "$folder/failed" ] || give_up

echo "arm-none-eabi-gcc is missing: fetching the system's package (about 55 MB) into $folder/"
mkdir -p "$folder/apt/lists/partial" && cd "$folder/apt" || give_up
apt="apt-get -qq -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD -o APT::Sandbox::User=$(id -un)"
$apt update 2>/dev/null
if $apt download gcc-arm-none-eabi binutils-arm-none-eabi; then
    for package in *.deb; do dpkg-deb -x "$package" unpacked || rm -rf unpacked; done
fi
if echo 'int x;' | unpacked/usr/bin/arm-none-eabi-gcc -c -x c - -o /dev/null; then
    mv unpacked/usr .. && cd .. && rm -rf apt
else
    cd .. && rm -rf apt && touch failed
    echo "That did not work; delete $folder/ to try again."
    give_up
fi
