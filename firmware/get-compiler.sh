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

echo "arm-none-eabi-gcc is missing: fetching the system's package (55 to 140 MB) into $folder/"
mkdir -p "$folder/apt/lists/partial" && cd "$folder/apt" || give_up
apt="apt-get -qq -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD -o APT::Sandbox::User=$(id -un)"
$apt update 2>/dev/null
fetch() {
    $apt download "$@" || return
    for package in *.deb; do dpkg-deb -x "$package" unpacked && rm "$package" || return; done
}
compiles() {
    echo '#include <stdint.h>' | unpacked/usr/bin/arm-none-eabi-gcc -ffreestanding -c -x c - -o /dev/null
}
# From version 15, Debian's compiler takes even stdint.h from picolibc (60 MB more).
if fetch gcc-arm-none-eabi binutils-arm-none-eabi &&
    { compiles 2>/dev/null || { fetch picolibc-arm-none-eabi && compiles; }; }; then
    mv unpacked/usr .. && cd .. && rm -rf apt
else
    cd .. && rm -rf apt && touch failed
    echo "That did not work; delete $folder/ to try again."
    give_up
fi
