// A long name, which is wrapped between its parts.
export const Wrapped = ({ text }: { text: string }) => (
  <>{text.split(/(?<=[./])(?=\D)/).map((part) => [part, <wbr />])}</>
);
